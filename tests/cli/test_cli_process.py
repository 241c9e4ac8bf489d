"""The command as a process: on a terminal, in a pipeline, and under signals."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import trio

from tests.cli.test_cli import (
    CRASH,
    MARK,
    NASTY,
    TAMED,
    code,
    configure,
    leave_waiting,
    offering,
    serving,
)
from tests.support.model_api import Error, Turn, call, mock_api
from tests.support.oauth_server import oauth_server
from tests.support.processes import PATIENCE, linux_only, wait_gone
from tests.support.stdio_server import entry

pytestmark = [linux_only, pytest.mark.slow]

COMMAND = [sys.executable, "-W", "error", "-m", "trio_mcp_host"]
STYLE = re.compile(r"\x1b\[[\d;]*m")
# All that we may send to a terminal: styles, erasing or going up a line, and readline's modes.
OUR_ESCAPES = re.compile(r"\x1b\[(?:[\d;]*m|2K|1A|\?(?:2004|1034)[hl])")
QUESTION = "[a]lways: "


class Screen:
    """The command on a terminal of 80 columns."""

    def __init__(self, process, master):
        self.process = process
        self.raw = b""
        self._master = master
        self._seen = 0

    @property
    def text(self):
        return OUR_ESCAPES.sub("", self.raw.decode(errors="replace")).replace("\r\n", "\n")

    @property
    def last_view(self):
        """What came after the last live view was erased."""
        return OUR_ESCAPES.sub("", self.raw.rpartition(b"\x1b[2K")[2].decode())

    def _read(self):
        assert select.select([self._master], [], [], PATIENCE)[0], self.text
        with contextlib.suppress(OSError):  # How a terminal says that its other end has closed.
            self.raw += (data := os.read(self._master, 65536))
            return data
        return b""

    def expect(self, pattern):
        while not (match := re.compile(pattern).search(self.text, self._seen)):
            assert self._read(), self.text
        self._seen = match.end()
        return match

    def type(self, keys):
        os.write(self._master, keys.encode())

    def answer(self, keys):
        self.expect(re.escape(QUESTION))
        self.type(keys)

    def finish(self):
        while self._read():
            pass
        assert "Traceback" not in self.text
        assert re.sub(r"[\r\n]", "", self.text).isprintable()
        return self.process.wait(PATIENCE)


@contextlib.contextmanager
def on_terminal(*arguments, **env):
    import termios

    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (40, 80))
    inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
    env = {**inherited, "TERM": "xterm-256color", "PYTHONIOENCODING": "utf-8", **env}
    # The terminal must be the controlling one, for Ctrl-C to become a signal.
    take_over = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-I", "-S", "-c", take_over, *COMMAND, *arguments]
    with subprocess.Popen(command, stdin=slave, env=env) as process:
        os.close(slave)
        try:
            yield Screen(process, master)
        finally:
            process.kill()
            os.close(master)


@contextlib.contextmanager
def piped(*arguments, stdout=subprocess.PIPE, **env):
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONUNBUFFERED": "", **env},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


# On a terminal


def test_status_is_live_and_ctrl_c_keeps_what_was_learnt_and_leaves_nothing():
    configure(**{"good": entry(), "读" * 40: CRASH, "hung": entry("stubborn(); hang()")})
    with on_terminal("status", "--verbose") as screen:
        pids = screen.expect(r"pids (\d+) (\d+)\n").groups()
        screen.expect(r"good +connected +2 .*\n.*读 ?… +failed .*\n. hung +pending .*━")
        screen.type("\x03")
        assert screen.finish() == -signal.SIGINT
    assert "no such database" in screen.last_view and "1 pending" in screen.last_view
    table = [line for line in screen.last_view.splitlines() if " s  " in line]
    assert len(table) == 3 and all(len(line) + line.count("读") <= 80 for line in table)
    assert b"\x1b[32m" in screen.raw
    trio.run(wait_gone, *map(int, pids))


def test_a_terminal_with_no_colour_and_no_unicode():
    configure(**{"读": entry(), "x" * 70: CRASH})
    with on_terminal("status", NO_COLOR="1", PYTHONIOENCODING="ascii") as screen:
        assert screen.finish() == 1
    assert screen.raw.isascii() and not STYLE.search(screen.raw.decode())
    assert re.search(r"\\u8bfb +connected +2 +[\d.]+ s  #", screen.last_view)
    assert screen.text.count("\\u") == screen.text.count("\\u8bfb")  # None of ours needs escaping.


def test_matches_get_more_of_their_descriptions():
    configure(s=offering({"name": "find", "description": NASTY * 9}))
    with on_terminal("tools", "find") as screen:
        assert screen.finish() == 0
    assert re.search(r"mcp__s__find  \d+ tokens\n  \\x1b.*\n  \S", screen.text)


def test_tools_fit_the_terminal():
    configure(s=offering({"name": "t", "description": NASTY * 9}))
    with on_terminal("tools") as screen:
        assert screen.finish() == 0
    [row] = [line for line in screen.text.splitlines() if "mcp__s__t" in line]
    assert len(row) == 80 and row.endswith("…") and "[red]x[/red]" in row
    assert "1 tool, about" in screen.text


def test_call_draws_progress_and_keeps_the_result_inert():
    configure(s=entry())
    params = f"dict(progressToken=ID, progress=1, total=2, message={NASTY!a})"
    source = f"send(method='notifications/progress', params={params}); reply(open('go').read())"
    os.mkfifo("go")
    with on_terminal("call", "mcp__s__run", code(source)) as screen:
        screen.expect(r"━{10} +1/2 \\x1b")
        Path("go").write_bytes(NASTY.replace("\r", "").encode())
        assert screen.finish() == 0
    assert screen.last_view.strip() == TAMED.replace("\\r", "")


def test_run_streams_and_an_escape_split_between_deltas_stays_inert():
    configure(s=entry())
    script = [Turn("Broken o", end="drop"), Turn("1234\x1b[2J56", end="hang")]
    with serving(mock_api(script)) as api, on_terminal("run", "go", **api.env) as screen:
        screen.expect(r"(?s)Broken o\n.*starts again.*1234\\x1b\[2J56")
        screen.type("\x03")
        assert screen.finish() == -signal.SIGINT


def test_run_asks_before_a_call_that_no_rule_allows():
    def write(name, padding=""):
        return call("mcp__s__run", code=f"open({name!r}, 'w'); reply('ok')", padding=padding)

    configure(s=entry())
    padding = "\u202e\x9b\U000e0041[red]" + "x" * 5000 + "the end"
    script = [call("mcp__s__echo"), write("a", padding), *map(write, "bcdef"), "All done."]
    with (
        serving(mock_api(script)) as api,
        on_terminal("run", "go", "--allow", "mcp__s__echo", **api.env) as screen,
    ):
        screen.type("y\n")  # Too early to count.
        for keys in ["n\n", "\n", "\x04", "what?\n", "Y\n", "a\n"]:
            screen.answer(keys)
        assert screen.finish() == 0
    assert [name for name in "abcdef" if Path(name).exists()] == list("def")
    assert screen.text.count(QUESTION) == 6 and screen.text.count("All done.\n") == 1
    assert r"\u202e\x9b\U000e0041[red]" + "x" * 5000 + "the end" in screen.text


def test_servers_are_served_during_a_question_and_ctrl_c_ends_it():
    configure(s=entry("stubborn(); signal.signal(signal.SIGUSR1, lambda *_: say('still here'))"))
    with (
        serving(mock_api([call("mcp__s__echo")])) as api,
        on_terminal("run", "-v", "go", **api.env) as screen,
    ):
        pids = list(map(int, screen.expect(r"pids (\d+) (\d+)\n").groups()))
        screen.expect(re.escape(QUESTION))
        os.kill(pids[0], signal.SIGUSR1)
        screen.expect("still here")
        screen.type("\x03")
        assert screen.finish() == -signal.SIGINT
    trio.run(wait_gone, *pids)


# In a pipeline

FLOOD = code("say('pid', os.getpid()); reply('读\\n' * 500_000)")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_the_command_quietly(unbuffered):
    configure(s=entry())
    env = {"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": unbuffered}
    with piped("call", "mcp__s__run", FLOOD, **env) as process:
        assert process.stdout.readline() == "读\n".encode()
        process.stdout.close()
        assert (process.stderr.read(), process.wait(PATIENCE)) == (b"", 141)


def test_a_closed_stderr_costs_no_result():
    configure(s=entry("say('hello')"))
    with piped("status", "--json", "--verbose") as process:
        process.stderr.close()
        assert json.load(process.stdout)["mcpServers"][0]["status"] == "connected"
        assert process.wait(PATIENCE) == 0


def test_a_full_disk():
    configure(s=entry())
    with open("/dev/full", "wb") as full, piped("status", stdout=full) as process:
        [complaint] = process.stderr.read().splitlines()
        assert b"could not be written" in complaint and process.wait(PATIENCE) == 1


def test_term_ends_the_command_while_a_pager_is_not_reading():
    configure(s=entry())
    with piped("call", "-v", "mcp__s__run", FLOOD) as process:
        pid = int(process.stderr.readline().split()[-1])
        process.stdout.readline()
        process.terminate()
        assert (process.wait(PATIENCE), process.stderr.read()) == (-signal.SIGTERM, b"")
    trio.run(wait_gone, pid)


def test_ctrl_c_during_the_imports():
    configure(s=entry("hang()"))
    with piped("status", PYTHONPROFILEIMPORTTIME="1") as process:
        assert any(b" trio." in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
        assert process.wait(PATIENCE) == -signal.SIGINT


def test_login_without_a_browser():
    with serving(oauth_server()) as server:
        configure(s={"url": server.url})
        with piped("login", "s", "--no-browser", BROWSER="touch opened %s") as process:
            url = next(line for line in process.stderr if b"http://127.0.0.1:" in line)
            urllib.request.urlopen(url.decode().strip(), timeout=PATIENCE).close()
            assert process.stdout.read() == b"Signed in to s, which has 3 tools.\n"
            assert process.wait(PATIENCE) == 0
    assert not Path("opened").exists()


# A server's questions

FORM = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "title": NASTY},
        "age": {"type": "integer", "minimum": 18},
        "size": {"type": "string", "oneOf": [{"const": "s", "title": "Small"}, {"const": "l"}]},
        "extras": {"type": "array", "items": {"enum": ["a", "b", "c"]}},
        "gift": {"type": "boolean", "default": False},
        "note": {"type": "string"},
    },
    "required": ["name", "age"],
}


def asking(**question):
    """Code for the `run` tool, which returns the answer that it gets."""
    params = {"message": f"Who? {NASTY}", **question}
    ask = f"send(id='q', method='elicitation/create', params={params!a})"
    return f"{ask}; reply('got ' + json.dumps(receive()['result'], sort_keys=True))"


def answer_received(screen):
    answer = json.loads(screen.expect(r"got (\{.*\})\n")[1])
    assert screen.finish() == 0
    return answer


def test_a_form_is_filled_in_on_the_terminal():
    configure(s=entry())
    with on_terminal("call", "mcp__s__run", code(asking(requestedSchema=FORM))) as screen:
        for prompt, keys in [
            (r"The server s asks:(?s:.*)Answer\? .*: ", "y"),
            (r":smile:: ", ""),
            (r"needs an answer(?s:.*):smile:: ", "Zoë"),
            (r"age \(integer\): ", "7"),
            (r"at least 18(?s:.*): ", "1.5"),
            (r"whole number(?s:.*): ", "30"),
            (r"1\. Small(?s:.*)size .*: ", "2"),
            (r"extras .*: ", "a, 3"),
            (r"gift .*default false\): ", ""),
            (r"note \(optional\): ", ""),
            (r"Send this\? .*: ", ""),
        ]:
            screen.expect(prompt)
            screen.type(f"{keys}\n")
        content = {"name": "Zoë", "age": 30, "size": "l", "extras": ["a", "c"], "gift": False}
        assert answer_received(screen) == {"action": "accept", "content": content}


@pytest.mark.parametrize(("keys", "action"), [("\n", "decline"), ("\x04", "cancel")])
def test_a_page_is_not_opened_without_consent(keys, action):
    configure(s=entry())
    source = asking(mode="url", url="https://ex\u0430mple.test/pay", elicitationId="1")
    with on_terminal("call", "mcp__s__run", code(source), BROWSER="touch opened %s") as screen:
        screen.expect(re.escape(r"Open this page at 'ex\u0430mple.test'? [y]es, [N]o: "))
        screen.type(keys)
        assert answer_received(screen) == {"action": action}
    assert not Path("opened").exists()


def test_a_question_is_asked_during_run():
    configure(s=entry())
    source = asking(requestedSchema={"type": "object", "properties": {}})
    with serving(mock_api([call("mcp__s__run", code=source), "Done."])) as api:
        with on_terminal("run", "go", "--allow", "mcp__s__*", **api.env) as screen:
            screen.expect(r"Agree\? .*: ")
            screen.type("y\n")
            assert answer_received(screen) == {"action": "accept", "content": {}}


def test_a_resume_asks_about_the_waiting_call_even_if_a_rule_allows_it():
    with serving(mock_api([MARK, "Done.", "Again."])) as api:
        command = "run", "--resume", leave_waiting(api), "--allow", "mcp__s__*", "two"
        for keys, exit_code in [("l\n", 1), ("y\n", 0)]:
            with on_terminal(*command, **api.env) as screen:
                screen.expect(r"Allow mcp__s__run\? .*\[l\]ater: ")
                assert not Path("ran").exists()
                screen.type(keys)
                assert screen.finish() == exit_code
    assert (Path("ran").read_text(), len(api.requests), api.refusals) == ("x", 3, [])


def test_a_waiting_call_whose_server_is_gone_can_be_declined():
    with serving(mock_api([MARK, "Done."])) as api:
        command = "run", "--resume", leave_waiting(api), "two"
        configure()
        for keys, exit_code in [("\n", 1), ("y\n", 0)]:
            with on_terminal(*command, **api.env) as screen:
                screen.expect(r"Decline it and go on\? .*: ")
                screen.type(keys)
                assert screen.finish() == exit_code
    assert (Path("ran").exists(), len(api.requests), api.refusals) == (False, 2, [])


# The chat


def test_a_chat_outlives_a_stopped_reply_and_a_failed_one():
    configure(s=entry())
    script = [
        "Hello.",
        call("mcp__s__run", code="say('busy')"),
        Error(400, "bad luck"),
        "Still here.",
    ]
    with serving(mock_api(script)) as api:
        with on_terminal("run", "-v", "--allow", "mcp__s__*", **api.env) as screen:
            for keys, shown in [
                ("", "Ctrl-C stops a reply"),
                ("one\n", r"Hello\.(?s:.*) out, \$0\.\d+\n"),
                ("\n", ""),
                ("two\n", "stderr: busy"),
            ]:
                if keys:
                    screen.expect("\n> ")
                    screen.type(keys)
                screen.expect(shown)
            screen.type("\x03")
            for shown, keys in [("Stopped", "three\n"), ("bad luck", "four\n"), ("so far", "\x04")]:
                screen.expect(f"{shown}(?s:.*)\n> ")
                screen.type(keys)
            screen.expect("To go on: trio-mcp-host run --resume")
            assert screen.finish() == 0
    assert api.refusals == []
    assert all(word in str(api.requests[-1]) for word in ("one", "Hello.", "two", "four"))


def test_ctrl_c_at_the_chats_prompt_leaves_the_terminal_as_it_was():
    import termios

    with serving(mock_api([])) as api, on_terminal("run", **api.env) as screen:
        screen.expect("\n> ")
        screen.type("half a")
        screen.expect("half a")
        screen.type("\x03")
        assert screen.finish() == -signal.SIGINT
        modes = termios.tcgetattr(screen._master)[3]
    assert modes & termios.ECHO and modes & termios.ICANON
