"""Servers that others wrote, or built with the official package, as real processes."""

import contextlib
import json
import math
import sys

import mcp_types as types
import pytest
import trio

from tests.support import package_server
from tests.support.model_api import call, mock_api
from tests.support.outside import npm_program
from tests.support.played_server import PlayedServer
from tests.support.processes import PATIENCE, Heard, text_of
from trio_mcp_host import (
    AgentOptions,
    CallError,
    CallTimeoutError,
    HostOptions,
    UserMessage,
    open_host,
    query,
)
from trio_mcp_host._protocol import handshake, link

OLD, NEW = "2025-11-25", "2026-07-28"
ELICIT = "trigger-elicitation-request"
PACKAGE = {"command": sys.executable, "args": [package_server.__file__]}


def everything():
    return {"command": npm_program("mcp-server-everything"), "args": ["stdio"]}


@pytest.fixture(params=[OLD, NEW])
def era(request, monkeypatch):
    """The package's server speaks both, and takes whichever it is greeted in."""
    if request.param == NEW:
        monkeypatch.setattr(handshake, "PROBE_TIMEOUT", math.inf)
    else:
        run = link.Link.greet
        monkeypatch.setattr(link.Link, "greet", lambda s, _: run(s, handshake.Greeting.LEGACY))
    return request.param


class Application:
    """Serves every capability, and keeps what it was told."""

    def __init__(self, content):
        self.asked = []
        self.logs = Heard()
        self.progress = []
        self.content = content

    def options(self, root):
        return {
            "roots": [root],
            "on_elicitation": self.elicit,
            "on_sampling": self.sample,
            "on_log": lambda server, level, data: self.logs(f"{server} {level} {data}"),
        }

    async def elicit(self, server, params):
        self.asked.append((server, params.message))
        return types.ElicitResult(action="accept", content=self.content)

    async def sample(self, server, params):
        self.asked.append((server, params.messages[0].content.text))
        content = types.TextContent(type="text", text="Sampled.")
        return types.CreateMessageResult(role="assistant", content=content, model="m")

    async def note(self, *progress):
        self.progress.append(progress)


@contextlib.asynccontextmanager
async def connected(server, **options):
    options = HostOptions(mcp_servers={"s": server}, mcp_timeout=PATIENCE, close_grace=0, **options)
    with trio.fail_after(2 * PATIENCE):
        async with open_host(options) as host:
            assert host.servers["s"].status == "connected", host.servers["s"].error

            async def use(tool, on_progress=None, **arguments):
                result = await host.call_tool(f"mcp__s__{tool}", arguments, on_progress=on_progress)
                assert not result.is_error, result
                return text_of(result)

            yield host, use


@pytest.mark.parametrize(("model", "search"), [("mock", True), ("openai:mock", False)])
async def test_the_agent_loop_on_three_servers(tmp_path, model, search):
    note = str(tmp_path / "note.txt")
    servers = {
        "files": {"command": npm_program("mcp-server-filesystem"), "args": [str(tmp_path)]},
        "everything": everything(),
        "package": PACKAGE,
    }
    script = [call("ToolSearch", query="write file")] * search + [
        call("mcp__files__write_file", path=note, content="héllo"),
        [
            call("mcp__files__read_text_file", path=note),
            call("mcp__everything__get-sum", a=1, b=2),
            call("mcp__package__add", a=20, b=22),
            call("mcp__files__read_text_file", path=str(tmp_path / "missing")),
        ],
        [
            call("mcp__everything__get-tiny-image"),
            call("mcp__everything__get-resource-links", count=2),
            call("mcp__everything__get-resource-reference", resourceType="Blob"),
            call("mcp__everything__get-structured-content", location="Chicago"),
        ],
        "All done.",
    ]
    async with mock_api(script) as api:
        options = AgentOptions(
            model=model,
            env=api.env,
            mcp_servers=servers,
            mcp_timeout=PATIENCE,
            tool_search=search,
            allowed_tools=[f"mcp__{name}" for name in servers],
        )
        init, *middle, result = [message async for message in query(prompt="Go.", options=options)]
    assert api.refusals == []
    assert {server["status"] for server in init.data["mcp_servers"]} == {"connected"}
    assert (result.subtype, result.result) == ("success", "All done.")
    *_, plain, rich = (message.content for message in middle if isinstance(message, UserMessage))
    for block, expected in zip(plain, ["héllo", "is 3", "42", "ENOENT"], strict=True):
        assert expected in str(block.content)
    assert [bool(block.is_error) for block in plain + rich] == [False] * 3 + [True] + [False] * 4
    assert "iVBOR" in json.dumps(api.requests[-1])  # The image.
    if search:
        first, second = ({tool["name"] for tool in r["tools"]} for r in api.requests[:2])
        assert "mcp__files__write_file" in second - first


async def test_server_everything(tmp_path):
    app = Application({"name": "Ada"})
    async with connected(everything(), log_level="debug", **app.options(tmp_path)) as (host, use):
        first, *_ = await host.list_resources("s")
        assert (await host.read_resource("s", first.uri)).contents[0].text
        templates = [each.uri_template for each in await host.list_resource_templates("s")]
        assert "demo://resource/dynamic/blob/{resourceId}" in templates
        assert (await host.read_resource("s", "demo://resource/dynamic/blob/1")).contents[0].blob
        with pytest.raises(CallError, match="not found"):
            await host.read_resource("s", "demo://nothing")

        assert "args-prompt" in [prompt.name for prompt in await host.list_prompts("s")]
        prompt = await host.get_prompt("s", "args-prompt", {"city": "Oslo"})
        assert "Oslo" in prompt.messages[0].content.text

        await use("trigger-long-running-operation", app.note, duration=0.03, steps=3)
        assert app.progress == [(1, 3, None), (2, 3, None), (3, 3, None)]

        assert tmp_path.as_uri() in await use("get-roots-list")
        await app.logs.wait("s info Roots updated: 1")
        assert "Ada" in await use(ELICIT)
        assert "Sampled." in await use("trigger-sampling-request", prompt="Why?")
    assert [server for server, _ in app.asked] == ["s", "s"]


@pytest.mark.parametrize("served", [None, "roots", "on_elicitation", "on_sampling"])
async def test_server_everything_is_offered_only_what_is_served(tmp_path, served):
    """It lists the tool that needs a capability only if the client has declared it."""
    needs = {
        "roots": "get-roots-list",
        "on_elicitation": ELICIT,
        "on_sampling": "trigger-sampling-request",
    }
    options = {served: Application({}).options(tmp_path)[served]} if served else {}
    async with connected(everything(), **options) as (host, _):
        listed = {tool.tool for tool in host.tools.values()}
    assert [option for option in needs if needs[option] in listed] == list(options)


async def test_the_package_server(era, tmp_path):
    app = Application({"name": "Ada"})
    async with connected(PACKAGE, **app.options(tmp_path)) as (host, use):
        status = host.servers["s"]
        assert (status.protocol_version, status.instructions) == (era, "Adds and asks.")
        assert status.server_info == {"name": "package", "version": "1.2"}
        assert {*(await use("capabilities")).split()} - {"extensions"} == {
            "elicitation",
            "roots",
            "sampling",
        }
        result = await host.call_tool("mcp__s__add", {"a": 1, "b": 2})
        assert result.structured_content == {"result": 3}

        assert [resource.uri for resource in await host.list_resources("s")] == ["note://motto"]
        [template] = await host.list_resource_templates("s")
        assert template.uri_template == "note://shout/{word}"
        assert (await host.read_resource("s", "note://shout/hi")).contents[0].text == "HI"
        assert [prompt.name for prompt in await host.list_prompts("s")] == ["review"]
        prompt = await host.get_prompt("s", "review", {"topic": "this"})
        assert prompt.messages[0].content.text == "Review this."

        assert await use("work", app.note) == "done"
        assert app.progress == [(1, 2, "step 1"), (2, 2, "step 2")]
        assert app.logs.lines == ["s warning nearly done"]

        assert await use("roots") == tmp_path.as_uri()
        assert await use("greet") == "Hello, Ada"
        assert await use("quote") == "Sampled."
        assert app.asked == [("s", "Who are you?"), ("s", "Say something.")]

        await use("grow")
        assert await use("sprout") == "new"


IN_PROCESS = {"type": "sdk", "name": "s", "instance": package_server.server}


@pytest.mark.parametrize("served", [None, "roots", "on_elicitation", "on_sampling"])
async def test_the_package_server_is_offered_only_what_is_served(era, tmp_path, served):
    options = {served: Application({}).options(tmp_path)[served]} if served else {}
    async with connected(IN_PROCESS, **options) as (host, use):
        assert host.servers["s"].protocol_version == era
        offered = {*(await use("capabilities")).split()}
        assert ("extensions" in offered) == (era == NEW)  # For tasks.
        assert offered - {"extensions"} == ({served.removeprefix("on_")} if served else set())


# The idle timeout


@pytest.mark.parametrize(
    ("kind", "era"), [("everything", OLD), ("package", OLD), ("package", NEW)], indirect=["era"]
)
async def test_a_slow_user_is_not_a_silent_server(kind, era, mock_clock):
    """The clock runs at its usual rate, and leaps an hour while the user is being asked."""
    mock_clock.rate = 1

    async def ponder(server, params):
        mock_clock.jump(3600)
        await trio.testing.wait_all_tasks_blocked()
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    server, tool = (PACKAGE, "greet") if kind == "package" else (everything(), ELICIT)
    options = HostOptions(
        mcp_servers={"s": server},
        mcp_timeout=PATIENCE,
        tool_idle_timeout=PATIENCE,
        close_grace=0,
        on_elicitation=ponder,
    )
    async with open_host(options) as host:
        assert "Ada" in text_of(await host.call_tool(f"mcp__s__{tool}"))


async def test_the_idle_clock_stands_still_for_just_as_long_as_the_user_takes(autojump_clock):
    async def ponder(server, params):
        await trio.sleep(64)
        return types.ElicitResult(action="decline")

    async def ask_then_hang(params):
        await trio.sleep(2)
        played.notify("progress", progressToken=params["_meta"]["progressToken"])
        await trio.sleep(2)
        form = {"type": "object", "properties": {}}
        await played.ask("elicitation/create", message="?", requestedSchema=form)
        await trio.sleep_forever()

    played = PlayedServer()
    played.handlers["tools/call"] = ask_then_hang
    server = {"type": "sdk", "name": "s", "instance": played}
    options = HostOptions(mcp_servers={"s": server}, tool_idle_timeout=3, on_elicitation=ponder)
    async with open_host(options) as host:
        with pytest.raises(CallTimeoutError, match="neither a reply nor progress for 3 s"):
            await host.call_tool("mcp__s__t")
        assert trio.current_time() == 2 + 3 + 64
