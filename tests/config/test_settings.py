import math
import os
from pathlib import Path

import attrs
import pytest

from trio_mcp_host import ConfigError, HostOptions, open_host
from trio_mcp_host._config.servers import ServerConfig
from trio_mcp_host._config.settings import MODEL_KEYS, read_settings

# Variable, option, default, a text, what it reads as, and another value for the option.
SETTINGS = [
    ("MCP_TIMEOUT", "mcp_timeout", 30, "1500", 1.5, 7),
    ("CLAUDE_CODE_MCP_STARTUP_WAIT_MS", "startup_wait", None, "0", 0, 7),
    ("MCP_CONNECTION_NONBLOCKING", "nonblocking", True, "0", False, True),
    ("MCP_CONNECT_TIMEOUT_MS", "connect_timeout", 5, " 250 ", 0.25, 0),
    ("MCP_TOOL_TIMEOUT", "tool_timeout", None, "2000", 2, math.inf),
    ("CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT", "tool_idle_timeout", None, "500", 0.5, 0),
    ("MAX_MCP_OUTPUT_TOKENS", "max_output_tokens", 25000, "10", 10, 7),
    ("ENABLE_TOOL_SEARCH", "tool_search", True, "False", False, True),
    ("MCP_DISCOVERY_CACHE", "discovery_cache", True, "OFF", False, True),
]


def read(**options):
    return read_settings(HostOptions(**options))


async def open_with(**options):
    async with open_host(HostOptions(**options)):
        pass


@pytest.mark.parametrize(("variable", "option", "default", "text", "value", "typed"), SETTINGS)
def test_option_over_env_over_process(monkeypatch, variable, option, default, text, value, typed):
    assert getattr(read(), option) == default
    monkeypatch.setenv(variable, text)
    assert getattr(read(), option) == value
    assert getattr(read(env={variable: ""}), option) == default
    assert getattr(read(**{option: typed}), option) == typed


@pytest.mark.parametrize("variable", [row[0] for row in SETTINGS])
@pytest.mark.parametrize("text", ["-1", "1.5", "30s", "1_000", "nan", "\u0663", "9" * 5000])
async def test_a_bad_variable_is_named(variable, text):
    with pytest.raises(ConfigError, match=variable):
        await open_with(env={variable: text})


@pytest.mark.parametrize("variable", ["MCP_TIMEOUT", "MCP_TOOL_TIMEOUT", "MAX_MCP_OUTPUT_TOKENS"])
async def test_a_limit_that_nothing_could_meet_is_refused(variable):
    with pytest.raises(ConfigError, match=f"{variable}.*1 or more"):
        await open_with(env={variable: "0"})


@pytest.mark.parametrize("text", ["auto", "AUTO:5"])
def test_only_tool_search_reads_auto(text):
    assert read(env={"ENABLE_TOOL_SEARCH": text}).tool_search is True
    with pytest.raises(ConfigError, match="MCP_DISCOVERY_CACHE"):
        read(env={"MCP_DISCOVERY_CACHE": text})


def test_disallowing_search_wins():
    class NoSearch(HostOptions):
        def _denied_tools(self):
            return ["ToolSearch"]

    assert read_settings(NoSearch(tool_search=True)).tool_search is False


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("mcp_timeout", -1),
        ("mcp_timeout", math.nan),
        ("mcp_timeout", "30"),
        ("mcp_timeout", True),
        ("startup_wait", 10**400),
        ("close_grace", math.inf),
        ("max_output_tokens", 1.5),
        ("nonblocking", "0"),
        ("setting_sources", "project"),
        ("setting_sources", ["global"]),
        ("roots", "/tmp"),
        ("plugins", [{"type": "git", "path": "x"}]),
        ("plugins", {"type": "local", "path": "x"}),
        ("mcp_servers", [{"command": "x"}]),
        ("env", {"PORT": 80}),
        ("env", {"A": "a\0"}),
        ("env", {"A=B": "c"}),
        ("cwd", "missing"),
        ("cwd", __file__),
        ("cwd", "a\0"),
        ("log_level", "INFO"),
    ],
)
async def test_a_bad_option_is_named(option, value):
    with pytest.raises(ConfigError, match=f"option {option}"):
        await open_with(**{option: value})


@pytest.mark.parametrize("option", attrs.fields_dict(HostOptions))
async def test_every_option_is_checked_and_documented(option):
    with pytest.raises(ConfigError, match=f"option {option}"):
        await open_with(**{option: object()})
    assert f"`{option}`" in (Path(__file__).parents[2] / "docs/settings.md").read_text("utf-8")


def test_cwd_is_absolute():
    os.mkdir("sub")
    assert read().cwd == Path.cwd()
    assert read(cwd="sub").cwd == Path.cwd() / "sub"
    assert read(cwd="~").cwd == Path(os.environ["HOME"])


@pytest.mark.parametrize(
    ("options", "server", "limits"),
    [
        ({}, {"type": "stdio"}, (100_000, 1800)),
        ({}, {"type": "ws"}, (100_000, 300)),
        ({}, {"type": "sdk"}, (100_000, math.inf)),
        ({"tool_timeout": 9}, {}, (9, math.inf)),
        ({}, {"timeout": 4000}, (4000, math.inf)),
        ({"tool_timeout": 9, "tool_idle_timeout": 2}, {"timeout": 40}, (40, 2)),
        ({"tool_idle_timeout": 2}, {"type": "sdk"}, (100_000, 2)),
        ({"tool_idle_timeout": 0}, {}, (100_000, math.inf)),
    ],
)
def test_call_limits(options, server, limits):
    assert read(**options).call_limits(ServerConfig(name="s", **server)) == limits


def test_a_child_gets_a_model_key_only_from_its_own_entry(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-inherited")
    monkeypatch.setenv("DATABASE_URL", "inherited")
    settings = read(env={"ANTHROPIC_AUTH_TOKEN": "dummy-option", "A": "option", "B": "option"})
    env = settings.child_env(ServerConfig(name="s", env={"B": "own", "OPENAI_API_KEY": "own"}))
    assert (env["DATABASE_URL"], env["A"], env["B"]) == ("inherited", "option", "own")
    assert MODEL_KEYS & env.keys() == {"OPENAI_API_KEY"}
    assert "dummy" not in repr(settings)
