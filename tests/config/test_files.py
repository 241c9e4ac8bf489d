import json
import os
import traceback
from pathlib import Path

import pytest

from trio_mcp_host import ConfigError, HostOptions
from trio_mcp_host._config.settings import read_settings
from trio_mcp_host._config.sources import load_servers

ENTRIES = {"a": {"command": "café", "args": ["//x", "/*y*/", ",]"]}, "b": {"url": "http://h/mcp"}}
CLEAN = json.dumps({"mcpServers": ENTRIES}, indent=2, ensure_ascii=False)


def load(**options):
    options = HostOptions(**options)
    return {server.name: server for server in load_servers(options, read_settings(options)).servers}


def write(path, content):
    if isinstance(content, dict):
        content = json.dumps(content)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def load_file(content):
    write(".mcp.json", content)
    return load()


def servers(command, names):
    return {"mcpServers": {name: {"command": command} for name in names}}


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n"),
        "/* one\ntwo */" + CLEAN.replace("\n", ' // "note"\n') + "// end",
        CLEAN.replace('",]"', '",]",').replace("\n}", ",\n}"),
        ENTRIES,
        {"$schema": "x", "//": "note", "inputs": [], **ENTRIES},
        {"servers": ENTRIES, "inputs": [{"id": "key"}]},
        {"mcpServers": {"_comment": "note", **ENTRIES}, "preferences": {"theme": "dark"}},
        {"mcpServers": {"a": ENTRIES["a"]}, "servers": {"b": ENTRIES["b"]}},
        {"mcpServers": {"a": ENTRIES["a"]}, "b": ENTRIES["b"]},
    ],
    ids=lambda content: ascii(content)[:30],
)
def test_files_as_people_save_them(content):
    assert load_file(content) == load_file(CLEAN)
    assert load()["a"].args == ("//x", "/*y*/", ",]")


@pytest.mark.parametrize(
    "content", ["", " \r\n", "\ufeff", b"\xff\xfe", "// {}\n/* */", "{}", '{"mcpServers": null}']
)
def test_an_empty_file_has_no_servers(content):
    assert load_file(content) == {}


def test_a_server_may_be_named_like_a_wrapper():
    assert load_file({"servers": {"command": "x"}})["servers"].command == "x"


def test_numbers_reach_the_server_as_written():
    server = load_file('{"s": {"command": "x", "args": [1.10, 1e3, 7], "timeout": 1500.0}}')["s"]
    assert (server.args, server.timeout) == (("1.10", "1e3", "7"), 1.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('/* a\nb */ {\n  "a" "hunter2"}', "line 3, column 6"),
        ('{"a":', "line 1, column 6"),
        (r'{"a": {"command": "C:\Users"}}', "write a backslash as"),
        ("```json\n{}\n```", "Markdown fence"),
        ("{'a': 1}", "double quotes"),
        ("{\u201ca\u201d: 1}", "LEFT DOUBLE QUOTATION MARK"),
        ("{\u00a0}", "NO-BREAK SPACE"),
        ('{\n"é": "hunter2"}'.encode("cp1252"), "line 2, column 2: this is not UTF-8"),
        ("[]", "must hold an object"),
        ('{"mcpServers": "a"}', "'mcpServers' must be an object"),
        ('{"mcpServers": {}, "mcpServers": {}}', "'mcpServers' twice"),
        ('{"command": "x"}', "no name"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(" " * (4 * 2**20 + 1), "4 MiB", id="large"),
    ],
)
def test_an_unusable_file_names_itself_and_the_cause(content, message):
    with pytest.raises(ConfigError, match=rf"\.mcp\.json.*{message}") as caught:
        load_file(content)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ('"s": {"command": "x"}, "s": {"command": "y"}', "name twice"),
        ('"s": {"command": "x", "command": "y"}', "'command' twice"),
        ('"s": {"command": "x", "env": {"A": "1", "A": "2"}}', "env has 'A' twice"),
        ('"s": "npx pkg"', "must be an object"),
        ('"s": {"t": {"command": "x"}}', "Did you mean 'mcpServers'"),
    ],
)
@pytest.mark.parametrize("wrapper", ["{%s}", '{"mcpServers": {%s}}'])
def test_a_bad_entry_fails_alone(wrapper, members, message):
    loaded = load_file(wrapper % (members + ', "ok": {"command": "x"}'))
    assert loaded["s"].error.startswith(f"{Path.cwd() / '.mcp.json'}, server 's': ")
    assert message in loaded["s"].error
    assert loaded["ok"].error is None


@pytest.mark.parametrize(
    ("options", "scopes"),
    [
        ({"setting_sources": ["user", "project", "local"]}, "dynamic local project user"),
        ({}, "dynamic project project"),
        ({"setting_sources": ["user"]}, "dynamic user user user"),
        ({"setting_sources": []}, "dynamic"),
        ({"setting_sources": ["user", "project"], "strict_mcp_config": True}, "dynamic"),
    ],
)
def test_precedence(tmp_path, options, scopes):
    projects = {os.getcwd(): servers("local", "ab"), "/elsewhere": servers("other", "z")}
    write(tmp_path / ".claude.json", servers("user", "abcd") | {"projects": projects})
    write(".mcp.json", servers("project", "abc"))
    code = {"a": {"command": "dynamic"}}
    loaded = load(mcp_servers=code, env={"HOME": str(tmp_path)}, **options).values()
    assert [server.scope for server in loaded] == scopes.split()
    assert [server.command for server in loaded] == scopes.split()


def test_the_personal_file_is_read_only_when_asked_for():
    path = Path(os.environ["HOME"], ".claude.json")
    write(path, "broken")
    assert load() == {}
    write(path, r'{"history": {"command": "cut \ud83d"}}')
    assert load(setting_sources=["user", "local"]) == {}


def test_mcp_servers_as_a_path_or_as_json(tmp_path):
    content = json.dumps(servers("${TOOL}", "s"))
    write(tmp_path / "other.json", content)
    for given in ("other.json", tmp_path / "other.json", content):
        server = load(mcp_servers=given, cwd=tmp_path, env={"TOOL": "x"})["s"]
        assert (server.scope, server.command, server.cwd) == ("dynamic", "x", str(tmp_path))
    for unreadable in ("missing.json", tmp_path):
        with pytest.raises(ConfigError, match="Cannot read"):
            load(mcp_servers=unreadable)


RUN = servers("${CLAUDE_PLUGIN_ROOT}/run", "s")


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({".mcp.json": RUN}, "folder"),
        ({".mcp.json": RUN, ".claude-plugin/plugin.json": {"name": "p"}}, "p"),
        ({".claude-plugin/plugin.json": {"name": "p", **RUN}}, "p"),
        ({"m.json": RUN, ".claude-plugin/plugin.json": {"mcpServers": "./m.json"}}, "folder"),
    ],
)
def test_plugins(files, name):
    for path, content in files.items():
        write(Path("folder", path), content)
    [server] = load(plugins=[{"type": "local", "path": "folder"}], strict_mcp_config=True).values()
    assert (server.name, server.scope) == (f"plugin:{name}:s", "plugin")
    assert server.command == f"{Path.cwd() / 'folder'}/run"


def test_plugins_that_cannot_be_used():
    plugins = [{"type": "local", "path": path} for path in ("a/p", "b/p")]
    write("a/p/.mcp.json", RUN)
    with pytest.raises(ConfigError, match="not a folder"):
        load(plugins=plugins)
    write("b/p/.mcp.json", RUN)
    with pytest.raises(ConfigError, match="both named 'p'"):
        load(plugins=plugins)
