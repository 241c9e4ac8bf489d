import json
import os
from pathlib import Path

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_mcp_host import HostOptions, RemoteServer, StdioServer
from trio_mcp_host._config.entries import parse_code_entry
from trio_mcp_host._config.servers import OAuthConfig, ServerConfig, StandIn
from trio_mcp_host._config.settings import MODEL_KEYS, read_settings
from trio_mcp_host._config.sources import load_servers

URL = "https://example.com/mcp"


def from_file(entry, **env):
    options = HostOptions(mcp_servers=json.dumps({"mcpServers": {"s": entry}}), env=env)
    [server] = load_servers(options, read_settings(options)).servers
    return server


def from_code(entry, name="s"):
    return parse_code_entry(name, entry, read_settings(HostOptions()))


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"command": "x", "env": {"P": 80, "D": True}}, {"env": {"P": "80", "D": "true"}}),
        ({"command": "x", "args": [80], "cwd": None}, {"args": ["80"]}),
        ({"command": "x\u00a0-y\u00a0pkg"}, {"args": ["-y", "pkg"]}),
        ({"command": "x -y pkg", "args": []}, {"args": ["-y", "pkg"]}),
        ({"command": r'x "a b" C:\d #e'}, {"args": ["a b", r"C:\d", "#e"]}),
        ({"command": "x ${ODD} ${NO:-c d}"}, {"args": ["it's b", "c d"]}),
        ({"command": "x", "autoApprove": ["t"], "alwaysAllow": ["t"], "description": "d"}, {}),
        ({"command": "x", "enabled": False}, {"disabled": True}),
        ({"command": "x", "disabled": "false", "timeout": "5000"}, {"timeout": 5000}),
    ],
)
def test_stdio_entries_as_people_write_them(written, clean, caplog):
    server = from_file(written, ODD="it's b")
    assert server.error is None
    assert server == from_file({"command": "x", **clean})
    assert not caplog.records


@pytest.mark.parametrize(
    ("entry", "kind", "fallback"),
    [
        ({"url": URL}, "http", True),
        ({"serverUrl": URL}, "http", True),
        ({"httpUrl": f" {URL} "}, "http", True),
        ({"url": URL, "type": "streamable-http"}, "http", False),
        ({"url": URL, "type": "streamableHttp"}, "http", False),
        ({"url": URL, "type": "HTTP"}, "http", False),
        ({"url": URL, "transport": "sse"}, "sse", False),
        ({"url": "${NO:-wss}://example.com/mcp"}, "ws", False),
    ],
)
def test_remote_types(entry, kind, fallback):
    server = from_file(entry)
    assert (server.error, server.type, server.sse_fallback) == (None, kind, fallback)
    assert server.url.endswith("://example.com/mcp")


def test_paths():
    home, cwd = os.environ["HOME"], os.getcwd()
    Path("my server").touch()
    for command in ("my server", f"{cwd}/my server", "/no such/server"):
        server = from_file({"command": command})
        assert (server.command, server.args, server.cwd) == (command, (), cwd)
    server = from_file({"command": f'"{cwd}/my server" -v'})
    assert (server.command, server.args) == (f"{cwd}/my server", ("-v",))
    server = from_file({"command": "~/bin/s", "cwd": "sub", "args": ["${workspaceFolder}"]})
    assert (server.command, server.args) == (f"{home}/bin/s", (cwd,))
    assert server.cwd == os.path.join(cwd, "sub")


def test_an_unset_variable_is_left_out_of_env_and_left_to_a_shell(caplog):
    server = from_file({"command": "sh", "args": ["-c", "${NO}"], "env": {"A": "${NO}", "B": "b"}})
    assert (server.error, server.args, server.env) == (None, ("-c", "${NO}"), {"B": "b"})
    assert ["variable NO" in message for message in caplog.messages] == [True]


def test_a_variable_that_the_entry_sets_is_left_to_its_program():
    """The form that mcp-remote's manual gives, which keeps a token off the command line."""
    args = ["mcp-remote", "https://a.example/mcp", "--header", "Authorization:${AUTH_HEADER}"]
    entry = {"command": "npx", "args": args, "env": {"AUTH_HEADER": "Bearer dummy"}}
    server = from_file(entry)
    assert (server.error, list(server.args)) == (None, args)
    assert "NO, which is not set" in from_file(entry | {"args": ["${AUTH_HEADER}${NO}"]}).error


def test_a_script_may_follow_several_shell_flags():
    assert from_file({"command": "sh", "args": ["-euc", "echo ${NO}"]}).error is None


def test_the_error_for_a_javascript_template_names_the_escape():
    error = from_file({"command": "node", "args": ["-e", "log(`${x}`)"]}).error
    assert "x, which is not set" in error and "double the dollar sign: $${NAME}" in error


@pytest.mark.parametrize(
    ("written", "given"),
    [
        ("log(`$${x} $${userHome}`)", "log(`${x} ${userHome}`)"),
        ("$${x:-${y}} $${input:a}", "${x:-${y}} ${input:a}"),
        ("`$$${price}`", "`$${price}`"),
        ("${NO:-$${x}}", "${x}"),
        ("${DOLLAR:-$}${NO:-5}", "$5"),
        ("pa$$word $$ $${1}", "pa$$word $$ $${1}"),
    ],
)
def test_a_second_dollar_sign_makes_a_reference_plain_text(written, given, caplog):
    server = from_file({"command": "node", "args": ["-e", written], "env": {"A": written}})
    assert (server.error, server.args[1], server.env["A"]) == (None, given, given)
    assert caplog.messages == []


def test_an_unset_variable_in_args_fails_the_entry():
    assert "NO, which is not set. Set it" in from_file({"command": "x", "args": ["${NO}"]}).error


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"watchPaths": ["."]}, "'watchPaths' is not a field"),
        ({"headers": {"A": "b"}}, "headers does not apply"),
        ({"timeout": 60}, "milliseconds"),
    ],
)
def test_what_may_surprise_is_a_warning(extra, message, caplog):
    assert from_file({"command": "x", **extra}).error is None
    assert message in caplog.text


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "needs a command"),
        ({"command": " "}, "command is empty"),
        ({"command": {"program": "x"}}, "command must be a string"),
        ({"command": "x 'y"}, "never closed"),
        ({"command": "cd d && x"}, "no shell"),
        ({"command": "KEY=hunter2 x"}, "no shell"),
        ({"command": "x", "url": URL}, "both command and url"),
        ({"comand": "x"}, "Did you mean 'command'"),
        ({"ulr": URL}, "Did you mean 'url'"),
        ({"command": "x", "arg": ["y"]}, "Did you mean 'args'"),
        ({"command": "x", "always_load": True}, "Did you mean 'alwaysLoad'"),
        ({"url": URL, "type": "htpp"}, "type must be"),
        ({"command": "x", "type": "stido"}, "Did you mean 'stdio'"),
        ({"command": "x", "type": "http"}, "needs a url"),
        ({"type": "sdk", "name": "s"}, "cannot come from a file"),
        ({"command": "x", "args": "-y hunter2"}, "args must be a list"),
        ({"command": "x", "args": ["a", None]}, "args[1] must be a string"),
        ({"command": "x", "args": ["hunter2\0"]}, "args[0] has a NUL"),
        ({"command": "x", "args": ["\ud800"]}, "args[0] has a character"),
        ({"command": "x", "env": ["A=hunter2"]}, "env must be an object"),
        ({"command": "x", "env": {"A=hunter2": ""}}, "env['A']"),
        ({"command": "x", "env": {"A": "${input:key}"}}, "${input:key}"),
        ({"command": "x", "timeout": 0}, "timeout must be"),
        ({"command": "x", "timeout": True}, "timeout must be"),
        ({"command": "x", "disabled": "maybe"}, "disabled must be"),
        ({"command": "${NO}"}, "command uses the variable NO"),
        ({"command": "x", "cwd": "${NO}"}, "cwd uses the variable NO"),
        ({"url": "${NO}"}, "url uses the variable NO"),
        ({"url": URL, "headers": {"A": "${env:NO}"}}, "headers['A'] uses the variable NO"),
        ({"url": "example.com/?key=hunter2"}, "must start with http://"),
        ({"url": URL, "type": "ws"}, "must start with ws://"),
        ({"url": "http://u:hunter2/x@h"}, "host or port"),
        ({"url": "http:///x"}, "host or port"),
        ({"url": "http://h/a\nb"}, "control character"),
        ({"url": URL, "httpUrl": URL + "2"}, "url and httpUrl differ"),
        ({"url": URL, "headers": {"A": "hunter2\r\nB: c"}}, "headers['A'] has a line break"),
        ({"url": URL, "headers": {"A": "${LINE}"}}, "headers['A'] has a line break"),
        ({"url": URL, "headers": {"A": "hunter2\u2026"}}, "not printable ASCII"),
        ({"url": URL, "headers": {"Key: hunter2": ""}}, "starting 'Key'"),
        ({"url": URL, "headers": {"A": "1", "a": "2"}}, "twice"),
        ({"url": URL, "oauth": {"clientID": "c"}}, "Did you mean 'clientId'"),
        ({"url": URL, "oath": {}}, "Did you mean 'oauth'"),
        ({"url": URL, "oauth": {"authServerMetadataUrl": "http://h/m"}}, "with https://"),
        ({"url": URL, "oauth": {"redirectUri": "https://h/callback"}}, "on this machine"),
        ({"url": URL, "oauth": {"redirectUri": "http://[::1]:1", "callbackPort": 2}}, "different"),
        ({"url": URL, "oauth": {"authorizationParams": {"state": "x"}}}, "cannot set state"),
        ({"url": URL, "oauth": {"resource": URL, "sendResource": False}}, "Keep one"),
        ({"url": URL, "oauth": {"callbackPort": 70000}}, "oauth.callbackPort"),
        ({"url": URL, "oauth": {"clientSecret": "hunter2"}}, "needs the clientId"),
        ({"url": URL, "oauth": {"grantType": "password"}}, "oauth.grantType must be"),
        (
            {"url": URL, "oauth": {"grantType": "client_credentials", "clientId": "c"}},
            "needs clientSecret and issuer",
        ),
    ],
)
def test_a_bad_entry_names_its_field_and_no_secret(entry, message):
    error = from_file(entry, LINE="hunter2\n").error
    assert message in error
    assert "hunter2" not in error


@pytest.mark.parametrize("key", sorted(MODEL_KEYS))
def test_a_model_key_is_never_sent(key):
    text = f"${{NO:-${{env:{key}}}}}"
    for extra in ({"url": URL + text}, {"headers": {"A": text}}, {"oauth": {"clientId": text}}):
        assert f"{key}, a model key" in from_file({"url": URL, **extra}, **{key: "dummy"}).error
    server = from_file({"command": "x", "env": {"K": text}}, **{key: "dummy"})
    assert (server.env, server.secrets) == ({"K": "dummy"}, ("dummy",))


def test_a_bad_entry_keeps_its_type_and_stays_disabled():
    server = from_file({"type": "sse", "url": "${NO}", "disabled": True, "heders": {}})
    assert (bool(server.error), server.type, server.disabled) == (True, "sse", True)


@pytest.mark.parametrize("scopes", ["a b", ["a", "b"]])
def test_oauth(scopes):
    oauth = {"clientId": "c", "clientSecret": "${S}", "issuer": URL, "scopes": scopes}
    oauth |= {"callbackPort": 8123, "grantType": "client_credentials"}
    assert from_file({"url": URL, "oauth": oauth}, S="dummy").oauth == OAuthConfig(
        client_id="c",
        client_secret="dummy",
        issuer=URL,
        scopes=("a", "b"),
        redirect_uri="http://localhost:8123/callback",
        client_credentials=True,
    )


def test_entries_from_code(caplog):
    typed = StdioServer(Path("x"), [Path("${HOME}")], timeout=500, always_load=True)
    assert from_code(typed) == ServerConfig(
        name="s", command="x", args=("${HOME}",), cwd=os.getcwd(), timeout=0.5, always_load=True
    )
    auth = httpx2.BasicAuth("u", "p")
    assert from_code(RemoteServer(URL, type="sse", auth=auth)) == ServerConfig(
        name="s", type="sse", url=URL, auth=auth
    )
    instance = object()
    assert from_code({"type": "sdk", "name": "n", "instance": instance}) == ServerConfig(
        name="s", type="sdk", instance=instance
    )

    class Fake(StandIn):
        def _as_config(self, name):
            return ServerConfig(name=name, type="ws", instance=self)

    fake = Fake()
    assert from_code(fake) == ServerConfig(name="s", type="ws", instance=fake)
    assert not caplog.records


def test_bad_entries_from_code():
    assert "httpx2.Auth" in from_code({"url": URL, "auth": "token"}).error
    assert "needs an instance" in from_code({"type": "sdk"}).error
    assert '"instance": server' in from_code(object()).error
    assert "args must be a list" in from_code(StdioServer("x", "-y")).error
    for name in ("", "a\x1b[2J", 5):
        assert "name must be" in from_code({"command": "x"}, name).error


KEYS = st.sampled_from(
    ["type", "command", "args", "env", "cwd", "url", "headers", "oauth", "timeout", "scopes"]
)
TEXTS = st.sampled_from(["http", URL, "http://[", "x y", "''", "${", "${NO}"]) | st.text(max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS | TEXTS, inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from([{}, {"command": "x"}, {"url": URL}]), st.dictionaries(KEYS, VALUES))
def test_any_entry_is_usable_or_has_a_printable_error(base, extra):
    for server in (from_file(base | extra), from_code(base | extra)):
        assert server.error.isprintable() if server.error else server.command or server.url
