"""Tasks, subscriptions, completion and skills, on servers that others wrote."""

import mcp_types as types
import trio
from mcp.extensions.skills.server import Skills
from mcp.server.mcpserver import Context, MCPServer

from tests.e2e.test_real_servers import connected, everything


async def test_tasks_subscriptions_and_completion_on_the_reference_server():
    steps, asked = [], []

    async def note(done, total, message):
        steps.append(message)

    async def choose(server, params):
        asked.append(params.message)
        return types.ElicitResult(action="accept", content={"interpretation": "snake"})

    async with connected(everything(), on_elicitation=choose) as (host, use):
        research = "simulate-research-query"
        report = await use(research, note, topic="python", ambiguous=True)
        assert "snake" in report
        assert len(asked) == 1
        assert len(steps) >= 2

        async def give_up(*progress):
            calling.cancel()

        with trio.CancelScope() as calling:
            await use(research, give_up, topic="owls")
        while (tasks := (await host.request("s", "tasks/list"))["tasks"])[1]["status"] == "working":
            pass  # Nothing waits for the cancellation, so this request can overtake it.
        assert [task["status"] for task in tasks] == ["completed", "cancelled"]

        found = await host.complete("s", "department", "E", prompt="completable-prompt")
        assert found.values == ["Engineering"]

        uri = (await host.list_resources("s"))[0].uri
        async with host.subscribe("s", uri) as changes:
            await use("toggle-subscriber-updates")
            assert (await changes.receive()).params.uri == uri


async def test_skills_that_the_package_serves(tmp_path):
    files = {
        "SKILL.md": b"---\nname: refunds\ndescription: Pay.\nmetadata: {on: yes}\n---\nBe kind.",
        "forms/a b.bin": b"\xff\x00",
    }
    (tmp_path / "refunds" / "forms").mkdir(parents=True)
    for path, data in files.items():
        (tmp_path / "refunds" / path).write_bytes(data)
    server = MCPServer("skilled", extensions=[Skills(tmp_path)])
    async with connected({"type": "sdk", "name": "s", "instance": server}) as (host, _):
        [skill] = await host.list_skills("s")
        assert skill == await host.get_skill("s", skill.uri)
        assert {path: await host.read_skill(skill, path) for path in skill.files} == files


async def test_a_subscription_to_the_packages_modern_server(mock_clock):
    """The clock stands still, so the host waits for its probe however slow the machine is."""
    server = MCPServer("notes")
    server.resource("note://a", name="a")(lambda: "a")

    @server.tool()
    async def edit(context: Context) -> str:
        await context.notify_resource_updated("note://a")
        await context.notify_prompts_changed()
        return "edited"

    async with connected({"type": "sdk", "name": "s", "instance": server}) as (host, use):
        assert host.servers["s"].protocol_version == "2026-07-28"
        async with host.subscribe("s", "note://a") as changes:
            await use("edit")
            assert (await changes.receive()).params.uri == "note://a"
            assert isinstance(await changes.receive(), types.PromptListChangedNotification)
