"""The command, in this process and with its output piped. test_cli_process.py has the rest."""

import ast
import contextlib
import json
import os
import re
import socket
import sys
import threading
from pathlib import Path

import pytest
import trio
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import trio_mcp_host
from tests.support.model_api import Error, Turn, call, mock_api
from tests.support.oauth_server import Reply, oauth_server
from tests.support.stdio_server import entry
from tests.support.web import searched
from trio_mcp_host import AgentOptions, PermissionResultDefer, SqliteSessionStore, query
from trio_mcp_host._cli import commands
from trio_mcp_host._cli.text import exact, inert

NASTY = "\x1b]0;title\x07\x9b2J\u202e\r[red]x[/red] :smile:"
TAMED = r"\x1b]0;title\x07\x9b2J\u202e\r[red]x[/red] :smile:"
CRASH = entry("say('no such database'); sys.exit(7)")
LEAVES_A_MARK = entry("open('started', 'w').close()")


def configure(path=".mcp.json", /, **servers):
    Path(path).write_text(json.dumps({"mcpServers": servers}))
    if path == ".mcp.json" and servers:
        assert invoke("trust").exit_code == 0


def offering(*tools):
    return entry(f"TOOLS[:] = {[{'inputSchema': {'type': 'object'}, **t} for t in tools]!a}")


def code(source):
    return json.dumps({"code": source})


def invoke(*arguments, **options):
    runner = CliRunner(catch_exceptions=False)
    return runner.invoke(commands.cli, arguments, prog_name="trio-mcp-host", **options)


def rows(table):
    return {line.split()[0]: line.split()[1:] for line in table.split("\n\n")[0].splitlines()}


@contextlib.contextmanager
def serving(mock):
    """Run a mock in a thread, as the command wants the main one to itself."""
    ready, done, opened = threading.Event(), threading.Event(), []

    async def serve():
        async with mock as server:
            opened.append(server)
            ready.set()
            await trio.to_thread.run_sync(done.wait)

    thread = threading.Thread(target=trio.run, args=[serve])
    thread.start()
    try:
        assert ready.wait(60)
        yield opened[0]
    finally:
        done.set()
        thread.join()


def run(script, *arguments, **options):
    with serving(mock_api(script)) as api:
        result = invoke("run", *arguments, env=api.env, **options)
    assert api.refusals == []
    return result, api


def test_only_the_public_api_is_used():
    used = set()
    for path in Path(commands.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("trio_mcp_host") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= 1 and not (node.module or "").startswith("trio_mcp_host.")
                if node.module == "trio_mcp_host":
                    used.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                ours = ast.unparse(node.value) in ("self", "super()")
                assert ours or ast.unparse(node) in ("os._exit", "readline.__doc__")
    assert {"open_host"} < used <= {*trio_mcp_host.__all__, "__version__"}


def test_the_manual_names_every_command_and_flag():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    for name, command in commands.cli.commands.items():
        assert f"## {name}" in manual or f"and {name}" in manual
        flags = [flag for param in command.params for flag in param.opts if flag.startswith("-")]
        assert [flag for flag in flags if f"`{flag}" not in manual] == []


def test_version():
    assert invoke("--version").stdout == f"trio-mcp-host {trio_mcp_host.__version__}\n"


# Foreign text


@given(st.text(st.characters(exclude_characters="\r")), st.integers(0, 20))
def test_it_makes_no_difference_where_text_is_cut(text, cut):
    assert inert(text[:cut]) + inert(text[cut:]) == inert(text)


def test_every_control_is_made_inert_and_prose_is_kept():
    controls = [*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), 0x2066]
    shown = inert("".join(map(chr, [*controls, 0xD800, 0xE0041])))
    assert shown.isascii() and shown.isprintable()
    prose = "naïve 读取\t👩\u200d💻 ❤\ufe0f\n"
    assert inert(prose) == prose
    assert inert("a\r\nb") == "a\nb"
    assert exact("读\u200d\ufe0f\xa0\u3164") == r"读\u200d\ufe0f\xa0\u3164"


# Where servers come from


@pytest.mark.parametrize("flags", [[], ["--config", ".mcp.json"]])
def test_the_users_own_settings_restrict_the_servers(flags):
    configure(s=offering({"name": "read"}, {"name": "read_all"}, {"name": "write"}))
    settings = Path.home() / ".claude" / "settings.json"
    settings.parent.mkdir()
    settings.write_text(json.dumps({"permissions": {"deny": ["mcp__s__read*"]}}))
    listed = json.loads(invoke("tools", "--json", *flags).stdout)["tools"]
    assert [tool["name"] for tool in listed] == ["mcp__s__write"]


@pytest.mark.parametrize("command", ["status", "tools", "call x", "login x", "logout x"])
def test_no_config(command):
    result = invoke(*command.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"no .mcp.json in {os.getcwd()}" in result.stderr
    assert '"mcpServers"' in result.stderr and "--scope all" in result.stderr


def test_a_config_with_no_servers():
    configure()
    result = invoke("status", "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"mcpServers": []})
    assert "no servers in .mcp.json" in result.stderr


def test_mistakes_in_a_config_or_setting():
    Path(".mcp.json").write_text('{"mcpServers": {\n  oops}}')
    for result, complaint in [
        (invoke("status"), "line 2, column 3"),
        (invoke("status", "--config", "absent.json"), "absent.json: No such file"),
        (invoke("status", env={"MCP_TIMEOUT": "soon"}), "MCP_TIMEOUT"),
    ]:
        assert result.exit_code == 2 and complaint in result.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("status", ["project"]),
        ("status --config other.json", ["other"]),
        ("--config other.json status -s project", ["other", "project"]),
        ("status --scope user --scope local", ["local", "user"]),
        ("-s all status", ["local", "project", "user"]),
    ],
)
def test_scopes(line, expected):
    off = entry(disabled=True)
    configure(project=off)
    configure("other.json", other=off)
    projects = {os.getcwd(): {"mcpServers": {"local": off}}}
    personal = {"mcpServers": {"user": off}, "projects": projects}
    (Path.home() / ".claude.json").write_text(json.dumps(personal))
    result = invoke(*line.split(), "--json")
    assert [server["name"] for server in json.loads(result.stdout)["mcpServers"]] == expected
    assert result.exit_code == 0


def test_warnings_and_verbose_output_go_to_stderr_inert():
    configure(s=entry(f"say({NASTY!a})", watchPaths=["."]))
    result = invoke("status", "--verbose")
    assert "warning: " in result.stderr and "'watchPaths'" in result.stderr
    assert f"stderr: {TAMED}\n" in result.stderr
    assert "watchPaths" not in result.stdout


# status


def test_status_draws_a_timeline_and_gives_each_failure_a_cause_and_a_fix():
    configure(
        hung=entry("hang()"),
        crash=CRASH,
        missing={"command": "no-such-program"},
        typo={"command": "x", "arg": []},
        off=entry(disabled=True),
    )
    result = invoke("status", env={"MCP_TIMEOUT": "1500", "FORCE_COLOR": "1"})
    assert (result.exit_code, result.stderr) == (1, "")
    table = rows(result.stdout)
    assert len(table["hung"][-1]) > len(table["missing"][-1]) > 0
    assert set(table["hung"][-1]) == {"#"}
    assert table["off"] == ["disabled", "-", "-"]
    for line in [
        "cause   it exited with code 7\n  stderr  no such database\n  fix     Run it by hand",
        "fix     If it is only slow, raise MCP_TIMEOUT",
        "'no-such-program' was not found\n  fix     Install it",
        ".mcp.json, server 'typo': 'arg' is not a field. Did you mean 'args'?\n  fix     Correct",
        "1 disabled, 4 failed; 0 tools",
    ]:
        assert line in result.stdout
    assert result.stdout.isascii() and "\x1b" not in result.stdout


def test_status_json():
    configure(good=entry(env={"TOKEN": "hunter2-secret"}), crash=CRASH)
    result = invoke("status", "--json")
    good, crash = json.loads(result.stdout)["mcpServers"]
    assert (good["name"], good["status"], len(good["tools"])) == ("good", "connected", 2)
    assert good["startupMs"] > 0 and "fix" not in good
    assert "no such database" in crash["error"] and "by hand" in crash["fix"]
    assert result.exit_code == 1 and "hunter2" not in result.output


def test_each_kind_of_failure_has_its_own_fix():
    async def unwell(request):
        return Reply(500)

    Path("plain").touch()
    with serving(oauth_server()) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server.routes["/unwell"] = unwell
        cases = {
            "Start the server": {"url": f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp"},
            "Check the path": {"url": f"{server.issuer}/elsewhere"},
            "The trouble is at the server": {"url": f"{server.issuer}/unwell"},
            "Check the credentials": {"url": server.url, "headers": {"Authorization": "Bearer no"}},
            "Sign in with: trio-mcp-host login 'Sign in": {"url": server.url},
            "Check that the file is a program": {"command": "./plain"},
            "Create that folder": entry(cwd="absent"),
            "Correct that entry": {"command": "${UNSET_FOR_THIS_TEST}"},
        }
        configure("my.json", **{fix.partition(" with:")[0]: e for fix, e in cases.items()})
        servers = json.loads(invoke("status", "--json", "-c", "my.json").stdout)["mcpServers"]
    assert [s["fix"][: len(fix)] for s, fix in zip(servers, cases, strict=True)] == list(cases)
    assert servers[4]["fix"].endswith("--config my.json")


def test_status_shows_the_message_of_a_stack_trace_and_not_its_frames():
    configure(s=entry(r"say('\x1b[31mError: no module\x1b[0m' + '\n    at f (x.js)' * 30); 1/0"))
    report = invoke("status").stdout
    assert "Error: no module\n" in report and "\n              at f" not in report


@pytest.mark.parametrize(
    "crash",
    [
        "raise KeyError('DSN')",
        "try: 1/0\nexcept Exception as e: raise KeyError('DSN') from e",
        "try: {}['DSN']\nexcept Exception as e: raise ExceptionGroup('tasks', [e]) from None",
        "def f(n): return g(n - 1) if n else {}['DSN']\ndef g(n): return f(n)\nf(200)",
    ],
)
def test_status_puts_a_python_exception_first_and_drops_its_frames(crash):
    Path("server.py").write_text(f"import sys; print('starting', file=sys.stderr)\n{crash}")
    configure(s={"command": sys.executable, "args": ["-I", "-S", "server.py"]})
    output = invoke("status").stdout.partition("  stderr  ")[2].partition("  fix")[0]
    assert output.startswith("KeyError: 'DSN'\n")
    assert not any(
        frame in output for frame in ("File", "Traceback", "^^", "raise", "return", "+-")
    )


def test_status_checks_only_the_servers_that_are_named():
    configure(s=entry(), other=LEAVES_A_MARK)
    result = invoke("status", "s")
    assert (result.exit_code, list(rows(result.stdout))) == (0, ["Server", "s"])
    result = invoke("status", "other", "othr")
    assert result.exit_code == 2 and "did you mean 'other'?" in result.stderr
    assert not Path("started").exists()


def test_status_keeps_names_and_errors_inert():
    configure(**{NASTY: entry(), "[bold]s": entry(f"say({NASTY!a}); sys.exit(1)")})
    report = invoke("status").stdout
    assert "[bold]s: failed" in report and "[red]x[/red] :smile:" in report
    assert report.replace("\n", "").isprintable()
    assert json.loads(invoke("status", "--json").stdout)["mcpServers"][0]["name"] == NASTY


def test_status_connects_although_the_cache_is_fresh():
    with serving(oauth_server()) as server:
        configure(s={"url": server.url, "headers": {"Authorization": f"Bearer {server.token()}"}})
        first = invoke("status")
        assert (first.exit_code, rows(first.stdout)["s"][:2]) == (0, ["connected", "3"])
        assert list(Path.home().rglob("tools/*"))
        server.access_tokens.clear()
        second = invoke("status")
    assert (second.exit_code, rows(second.stdout)["s"][0]) == (1, "needs-auth")


# tools

PATH = {"type": "string", "description": "Where it is."}
READ = {
    "name": "read_file",
    "description": "Read a file.\nAll of it.",
    "inputSchema": {"type": "object", "properties": {"path": PATH}, "required": ["path"]},
}


def test_tools_lists_one_tool_to_a_line_with_its_size():
    configure(s=offering(READ, {"name": "big", "description": "x" * 4000}), crash=CRASH)
    result = invoke("tools")
    _, read, big = (line.split(maxsplit=2) for line in result.stdout.splitlines())
    assert read[1:] == ["mcp__s__read_file", "Read a file. All of it."]
    assert 40 < int(read[0]) < 60 and 1000 < int(big[0]) < 1030
    assert result.exit_code == 0 and "left out: crash (failed)" in result.stderr


def test_tools_searches():
    configure(s=offering(READ, {"name": "send_mail"}, {"name": "delete_file"}))
    found = json.loads(invoke("tools", "read", "files", "-n", "1", "--json").stdout)["tools"]
    assert [(t["name"], t["inputSchema"]) for t in found] == [
        ("mcp__s__read_file", READ["inputSchema"])
    ]
    nothing = invoke("tools", "zebra")
    assert (nothing.exit_code, nothing.stdout) == (1, "")
    assert "No tool matches 'zebra' among 3 tools" in nothing.stderr


def test_tools_describes_one_tool_and_starts_only_its_server():
    configure(s=offering(READ), other=LEAVES_A_MARK)
    assert (
        "path  string, required\n      Where it is." in invoke("tools", "mcp__s__read_file").stdout
    )
    assert not Path("started").exists()


def test_tools_keeps_descriptions_and_schemas_inert():
    properties = {NASTY: {"type": [NASTY, 5], "description": NASTY}, "odd": True}
    schema = {"type": "object", "properties": properties, "required": 5}
    configure(s=offering({"name": "t", "description": NASTY, "inputSchema": schema}))
    for words in [(), ("mcp__s__t",)]:
        report = invoke("tools", *words).stdout
        assert r"\x1b]0;title" in report and "[red]x[/red] :smile:" in report
        assert report.replace("\n", "").isprintable()
    assert json.loads(invoke("tools", "--json").stdout)["tools"][0]["description"] == NASTY


# call


def test_call_starts_only_its_server_and_pipes_the_result_as_it_came():
    configure(s=entry(), other=LEAVES_A_MARK)
    text = f"{NASTY}\t读 {'long ' * 50}"
    result = invoke("call", "mcp__s__echo", json.dumps({"text": text}))
    assert (result.exit_code, result.stdout_bytes, result.stderr) == (0, f"{text}\n".encode(), "")
    assert not Path("started").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_call_reads_arguments_from_stdin(encoding):
    configure(s=entry())
    result = invoke("call", "mcp__s__echo", "-", input='{"text": "é"}\r\n'.encode(encoding))
    assert result.stdout == "é\n"


def test_call_needs_no_arguments():
    configure(s=entry("handlers['tools/call'] = lambda m: reply(str(m['params']['arguments']))"))
    assert invoke("call", "mcp__s__echo").stdout == "{}\n"


@pytest.mark.parametrize(
    "bad", ["{a: 1}", "[1]", "", '{"a": NaN}', '{"a": 1e999}', "[" * 99_999], ids=len
)
def test_call_refuses_bad_json_before_starting_anything(bad):
    configure(s=LEAVES_A_MARK)
    result = invoke("call", "mcp__s__echo", bad)
    assert result.exit_code == 2 and "Write an object" in result.stderr
    assert not Path("started").exists()


def test_call_shows_progress():
    configure(s=entry())
    params = f"dict(progressToken=ID, progress=1, total=4, message={NASTY!a})"
    source = f"send(method='notifications/progress', params={params}); reply('done')"
    result = invoke("call", "mcp__s__run", code(source))
    assert result.stdout == "done\n"
    assert result.stderr.startswith(r"progress: 1/4 \x1b]0;title")


def test_call_with_other_content_than_text():
    configure(s=entry())
    content = [
        {"type": "image", "data": "AAAAAA==", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
        {"type": "resource_link", "uri": "file:///b", "name": "b"},
    ]
    arguments = code(f"reply({{'content': {content}}})")
    result = invoke("call", "mcp__s__run", arguments)
    assert result.stdout == "inside\nfile:///b\n" and "image/png, 4 bytes" in result.stderr
    assert (
        json.loads(invoke("call", "mcp__s__run", arguments, "--json").stdout)["content"] == content
    )
    arguments = code("reply({'content': [], 'structuredContent': {'n': None}})")
    assert json.loads(invoke("call", "mcp__s__run", arguments).stdout) == {"n": None}
    whole = json.loads(invoke("call", "mcp__s__run", arguments, "--json").stdout)
    assert whole["structuredContent"] == {"n": None}


@pytest.mark.parametrize(
    ("name", "source", "exit_code", "complaint"),
    [
        ("mcp__files__run", "reply(text('no') | {'isError': True})", 1, "reported an error"),
        ("mcp__files__run", "sys.exit(3)", 1, "may have run"),
        ("mcp__files__run", f"send(id=ID, error=dict(code=1, message={NASTY!a}))", 1, "[red]x"),
        ("mcp__crash__run", "", 1, "stderr  no such database"),
        ("mcp__files__ecoh", "", 2, "Did you mean mcp__files__echo?"),
        ("mcp__file__echo", "", 2, "Did you mean mcp__files__echo?"),
        ("mcp__nobody__x", "", 2, "The servers are: files, crash"),
        ("ecoh", "", 2, "Did you mean mcp__files__echo?"),
        ("echo", "", 2, "crash did not connect, and may also have a tool named 'echo'"),
    ],
)
def test_call_fails(name, source, exit_code, complaint):
    configure(files=entry(), crash=CRASH)
    result = invoke("call", name, code(source))
    assert result.exit_code == exit_code and complaint in result.stderr
    assert result.stderr.replace("\n", "").isprintable()


def test_call_takes_a_bare_name_that_only_one_server_has():
    configure(a=entry(), b=offering({"name": "run"}))
    assert invoke("call", "echo", '{"text": "hello"}').stdout == "hello\n"
    result = invoke("call", "run", code("open('ran', 'w'); reply('')"))
    assert result.exit_code == 2 and "mcp__a__run or mcp__b__run?" in result.stderr
    assert not Path("ran").exists()


# resources and prompts


def answering(results):
    return entry(*(f"handlers[{m!r}] = lambda m: reply({r})" for m, r in results.items()))


def test_resources_are_listed_and_a_broken_server_is_left_out():
    resources = [{"uri": "file:///a", "name": "a", "description": NASTY}]
    templates = [{"uriTemplate": "db://{table}", "name": "t"}]
    lists = {
        "resources/list": ascii({"resources": resources}),
        "resources/templates/list": ascii({"resourceTemplates": templates}),
    }
    configure(s=answering(lists), crash=CRASH)
    result = invoke("resources")
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [
        ["Server", "Resource"],
        ["s", "file:///a"],
        ["s", "db://{table}"],
    ]
    assert result.stdout.replace("\n", "").isprintable()
    assert result.exit_code == 0 and "crash is left out: it exited with code 7" in result.stderr
    listed = json.loads(invoke("resources", "s", "--json").stdout)
    assert listed["resourceTemplates"] == [{"server": "s", **templates[0]}]
    result = invoke("resources", "crash")
    assert result.exit_code == 1 and "stderr  no such database" in result.stderr


@pytest.mark.parametrize(
    ("contents", "output"),
    [
        ([{"text": "é\r\nno end"}], "é\r\nno end".encode()),
        ([{"blob": "AP/+Cg=="}], b"\0\xff\xfe\n"),
        ([{"text": "a"}, {"blob": "AAAA"}, {"text": "b"}], b"a\nb\n"),
    ],
)
def test_a_resource_is_piped_as_it_is(contents, output):
    result = {"contents": [{"uri": "file:///a", **content} for content in contents]}
    configure(s=answering({"resources/read": ascii(result)}), other=LEAVES_A_MARK)
    assert invoke("resources", "s", "file:///a").stdout_bytes == output
    assert not Path("started").exists()


def test_prompts_are_listed_and_filled_in():
    prompt = {"name": "p", "arguments": [{"name": "n", "required": True}, {"name": "style"}]}
    said = "{'type': 'text', 'text': repr(m['params']['arguments'])}"
    results = {
        "prompts/list": ascii({"prompts": [prompt]}),
        "prompts/get": f"{{'messages': [{{'role': m['params']['name'], 'content': {said}}}]}}",
    }
    configure(s=answering(results))
    assert invoke("prompts").stdout.splitlines()[1].split() == ["s", "p", "n", "[style]"]
    assert invoke("prompts", "s", "user", '{"n": 5}').stdout == "{'n': '5'}\n"
    assert invoke("prompts", "s", "assistant").stdout == "assistant: {}\n"
    assert invoke("prompts", "t", "user").exit_code == 2


# run


@pytest.mark.parametrize("model", ["some-model", "openai:some-model"])
def test_run_pipes_the_answer_alone(model):
    configure(s=entry(), typo={"command": "x", "arg": []})
    script = [[f"Looking. {NASTY}", call("mcp__s__echo", text=f"ping {NASTY}")], f"Pong. {NASTY}"]
    result, api = run(script, "say", "ping", "--allow", "mcp__x__y,mcp__s__*", "--model", model)
    assert (result.exit_code, result.stdout) == (0, f"Pong. {NASTY}\n")
    for line in ["typo is left out", "model: Looking.", "> mcp__s__echo {", "< ping", "2 turns"]:
        assert line in result.stderr
    assert result.stderr.replace("\n", "").isprintable()
    assert api.requests[0]["model"] == "some-model" and "say ping" in str(api.requests[0])


def test_run_offers_a_projects_skills_only_when_asked_to():
    Path(".claude/skills/pdf").mkdir(parents=True)
    Path(".claude/skills/pdf/SKILL.md").write_text("---\ndescription: Paper.\n---\nFold it.")
    assert "Paper." not in str(run(["Done."], "go")[1].requests)
    for name in ("pdf", "all"):
        result, api = run([call("Skill", skill="pdf"), "Done."], "go", "--skill", name)
        assert "Paper." in str(api.requests[0]) and "Fold it." in str(api.requests[1])
        assert f"--skill {name}" in result.stderr


def test_run_shows_the_calls_of_a_program():
    configure(s=entry())
    script = [call("RunCode", code="await call_tool('mcp__s__echo', {'text': 'ping'})"), "Done."]
    result, _ = run(script, "go", "--allow", "mcp__s__*", "--code")
    assert (result.exit_code, result.stdout) == (0, "Done.\n")
    steps = [line.partition("] ")[2] for line in result.stderr.split("\n") if "[program]" in line]
    assert steps == ['> mcp__s__echo {"text": "ping"}', "< ping"]
    assert re.search(r"To go on: trio-mcp-host run --resume \S+ --code\n", result.stderr)


def test_run_shows_what_a_subagent_does():
    configure(s=entry())
    agents = {"helper": {"description": "It helps.", "prompt": "You help."}}
    Path("agents.json").write_text(json.dumps(agents), encoding="utf-8-sig")
    delegate = call("Agent", description="Ping\x1b", prompt="Go.", subagent_type="helper")
    script = [delegate, call("mcp__s__echo", text="ping"), "Report.", "Done."]
    result, _ = run(script, "go", "--allow", "mcp__s__*", "--agents", "agents.json")
    assert (result.exit_code, result.stdout) == (0, "Done.\n")
    steps = [line.partition("] ")[2] for line in result.stderr.split("\n") if "  [Ping" in line]
    assert steps == ['> mcp__s__echo {"text": "ping"}', "< ping", "completed"]
    assert "--agents agents.json" in result.stderr and "\x1b" not in result.stderr


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "cannot be read as JSON"),
        ("[]", "must map each"),
        ('{"a": {"tool": []}}', "has 'tool'"),
        ('{"a": {"description": ""}}', "prompt must be a string"),
    ],
)
def test_run_refuses_a_faulty_file_of_subagents(text, complaint):
    Path("agents.json").write_text(text)
    result, _ = run([], "go", "--agents", "agents.json")
    assert result.exit_code == 2 and complaint in result.stderr


def test_run_denies_when_there_is_nobody_to_ask():
    configure(s=entry())
    script = [call("mcp__s__run", code="open('ran', 'w'); reply('')"), "I may not."]
    result, _ = run(script, "go", input="y\n")
    assert "--allow mcp__s__run" in result.stderr and not Path("ran").exists()
    assert (result.exit_code, result.stdout) == (0, "I may not.\n")


def test_run_takes_its_prompt_from_stdin_and_goes_on_without_servers():
    result, api = run([Turn("Cut o", "max_tokens")] * 4, "-", input="\ufeffa long prompt".encode())
    assert api.requests[0]["messages"][0]["content"][0]["text"] == "a long prompt"
    assert "warning: there is no .mcp.json" in result.stderr and "cut off" in result.stderr
    assert (result.exit_code, result.stdout) == (1, "")


@pytest.mark.parametrize(
    ("script", "arguments", "exit_code", "complaint"),
    [
        ([Error(401, "bad key")], ["go"], 1, "Check the key in ANTHROPIC_API_KEY"),
        ([call("mcp__s__echo")], ["go", "--max-turns", "1"], 1, "(--max-turns)"),
        ([], ["go", "--allow", "echo"], 2, "Write mcp__SERVER__TOOL"),
        ([], ["go", "--allow", "mcp__*"], 2, "error: --allow 'mcp__*' names no server"),
        ([], [" "], 2, "it is empty"),
        ([], [], 2, "a chat needs a terminal"),
        ([], ["go", "--resume", "abc"], 2, "no conversation's id starts with 'abc'"),
        ([], ["go", "--continue", "--no-store"], 2, "only one of"),
    ],
)
def test_run_fails(script, arguments, exit_code, complaint):
    configure(s=entry())
    result, _ = run(script, *arguments)
    assert (result.exit_code, result.stdout) == (exit_code, "") and complaint in result.stderr


def stored():
    return json.loads(invoke("conversations", "--json").stdout)["conversations"]


def prompts_in(request):
    said = [block.get("text") for message in request["messages"] for block in message["content"]]
    return [text for text in said if text in ("one", "two", "three", "four")]


def test_run_stores_its_conversations_and_goes_on_with_them():
    with serving(mock_api(lambda request: "Yes.")) as api:

        def ask(*arguments):
            result = invoke("run", *arguments, env=api.env)
            assert (result.exit_code, result.stdout) == (0, "Yes.\n")
            return result.stderr, prompts_in(api.requests[-1])

        said, _ = ask("--continue", "one")
        [first] = stored()
        assert "this is a new one" in said and f"run --resume {first['id']}" in said
        assert re.search(r"out, \$0\.\d{4}\n", said)
        assert ask("two")[1] == ["two"]
        assert "--resume" not in ask("--no-store", "four")[0]
        said, sent = ask("--continue", "three")
        assert sent == ["two", "three"] and "so far" in said
        assert ask("--resume", first["id"][:8], "three")[1] == ["one", "three"]
        said, sent = ask("--continue", "four", "--model", "unpriced")
        assert sent == ["one", "three", "four"] and "cost unknown" in said
    assert api.refusals == []
    assert [each["summary"] for each in stored()] == ["one", "two"]


def test_a_variable_names_the_store_and_no_store_still_holds(monkeypatch):
    configure(s=entry())
    monkeypatch.setenv("TRIO_MCP_HOST_STORE", str(path := Path.home() / "talk.db"))
    assert run(["Yes."], "--no-store", "private")[0].exit_code == 0
    assert not path.exists()
    run(["Yes."], "kept")
    assert path.exists() and [each["summary"] for each in stored()] == ["kept"]


def test_conversations_are_listed_shown_and_deleted_by_folder(monkeypatch):
    for folder in ("a-b", "a/b"):  # The store files these two together.
        os.makedirs(Path.home() / folder)
        monkeypatch.chdir(Path.home() / folder)
        run(["Hello."], f"in {folder} {NASTY}")
    heading, row = invoke("conversations").stdout.splitlines()
    id = row.split()[0]
    assert heading.startswith("Id") and "in a/b" in row and row.isprintable()
    assert invoke("conversations", id[:4]).stdout.endswith("assistant: Hello.\n")
    assert invoke("conversations", "--delete", id, "nothing").exit_code == 2 and stored()
    assert invoke("conversations", "--delete", id).exit_code == 0 and not stored()
    monkeypatch.chdir(Path.home() / "a-b")
    assert len(stored()) == 1


def test_run_goes_on_without_a_store_that_cannot_be_used():
    path = SqliteSessionStore().path
    path.parent.mkdir(parents=True)
    path.write_text("not a database" * 100)
    result, _ = run(["Yes."], "go")
    assert (result.exit_code, result.stdout) == (0, "Yes.\n")
    assert "will not be stored" in result.stderr
    result, api = run([], "--continue", "go")
    assert (result.exit_code, api.requests) == (1, []) and str(path) in result.stderr
    assert path.read_text() == "not a database" * 100


def test_run_without_a_key_starts_nothing():
    configure(s=LEAVES_A_MARK)
    result = invoke("run", "go")
    assert result.exit_code == 2 and "ANTHROPIC_API_KEY" in result.stderr
    assert not Path("started").exists()


# login and logout


@pytest.fixture
def browser(monkeypatch):
    """`webbrowser` reads the variable once, so its memory is cleared."""
    visit = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).close()"
    monkeypatch.setenv("BROWSER", f"{sys.executable} -I -S -c '{visit}' %s")
    monkeypatch.setattr("webbrowser._tryorder", None)


def test_login_and_logout(browser):
    with serving(oauth_server()) as server:
        configure(s={"url": server.url}, other=LEAVES_A_MARK)
        result = invoke("login", "s")
        assert (result.exit_code, result.stdout) == (0, "Signed in to s, which has 3 tools.\n")
        assert "http://127.0.0.1:" in result.stderr
        assert not any(secret in result.output for secret in server.secrets)
        assert invoke("call", "mcp__s__whoami").exit_code == 0
        assert invoke("logout", "s").stdout == "Signed out of s.\n"
        assert invoke("logout", "s").stdout == "You were not signed in to s.\n"
        result = invoke("call", "mcp__s__whoami")
        assert result.exit_code == 1 and "trio-mcp-host login s" in result.stderr
    assert not Path("started").exists()


def test_login_fails(browser):
    with serving(oauth_server()) as server:
        server.consents = False
        configure(remote={"url": server.url}, local=entry())
        for name, exit_code, complaint in [
            ("remote", 1, "signing in to server 'remote' failed"),
            ("local", 1, "not remote"),
            ("remot", 2, "did you mean 'remote'?"),
        ]:
            result = invoke("login", name)
            assert (result.exit_code, result.stdout) == (exit_code, "")
            assert complaint in result.stderr


def test_run_searches_the_web_once_that_is_allowed():
    search = call("WebSearch", query="trio")
    result, api = run([search, "Done."], "--tool", "WebSearch", "Go.")
    assert "--allow WebSearch" in result.stderr and len(api.requests) == 2
    result, api = run([[search, search], searched(), searched(), "Done."], "-a", "WebSearch", "Go.")
    assert (result.exit_code, result.stdout) == (0, "Done.\n") and "nurseries" in result.stderr
    assert "--tool WebSearch" in result.stderr


def leave_waiting(api):
    """A program defers the model's call, in the store that the command uses."""

    async def defer(name, input, context):
        return PermissionResultDefer()

    async def converse():
        options = AgentOptions(
            mcp_servers={"s": entry()},
            env=api.env,
            can_use_tool=defer,
            session_store=SqliteSessionStore(),
        )
        return [message async for message in query(prompt="one", options=options)][-1]

    configure(s=entry())
    return trio.run(converse).session_id


MARK = call("mcp__s__run", code="open('ran', 'a').write('x'); reply('')")


def test_with_no_terminal_a_waiting_call_needs_a_rule():
    with serving(mock_api([MARK, "Done."])) as api:
        id = leave_waiting(api)
        left = invoke("run", "--resume", id, env=api.env)
        assert (left.exit_code, Path("ran").exists()) == (1, False)
        assert "--allow mcp__s__run" in left.stderr and "is still waiting" in left.stderr
        done = invoke("run", "--resume", id, "--allow", "mcp__s__run", env=api.env)
        assert (done.exit_code, done.stdout, Path("ran").read_text()) == (0, "Done.\n", "x")
        late = invoke("run", "--resume", id, "--allow", "mcp__s__run", env=api.env)
        assert late.exit_code == 2 and "no call is waiting" in late.stderr


def test_with_no_terminal_a_prompt_declines_a_waiting_call():
    with serving(mock_api([MARK, "Done."])) as api:
        result = invoke("run", "--resume", leave_waiting(api), "two", env=api.env)
    assert (result.stdout, Path("ran").exists(), api.refusals) == ("Done.\n", False, [])
    assert "declines the waiting call mcp__s__run" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--http", "0.0.0.0:0", "--no-token"], "leave out --no-token"),
        (["--http", "localhost"], "has no port"),
        (["--allow", ""], "a rule is empty"),
        (["--idle-stop", "0"], "not in the range"),
        ([], "there is no .mcp.json"),
    ],
)
def test_mistakes_in_serve(flags, message):
    result = invoke("serve", *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in " ".join(result.stderr.split())
