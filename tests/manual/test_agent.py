"""Each program in docs/agent.md, run as it stands against a mock of the model's API."""

import trio

from tests.support.manual import example
from tests.support.model_api import call, mock_api
from tests.support.shell import last_result
from tests.support.web import searched


async def run_example(heading, script, monkeypatch):
    """The requests that the model got. The program has a thread, since it starts its own loop."""
    code = compile(example("agent.md", heading), heading, "exec")
    async with mock_api(script) as api:
        for name, value in api.env.items():
            monkeypatch.setenv(name, value)
        await trio.to_thread.run_sync(exec, code, {"__name__": __name__})
    assert api.refusals == []
    return api.requests


async def test_one_prompt(monkeypatch, capsys):
    script = [call("mcp__shop__stock", item="cups"), "Twelve."]
    requests = await run_example("One prompt", script, monkeypatch)
    assert "12 cups" in last_result(requests[1])
    assert capsys.readouterr().out == "Twelve.\n"


async def test_a_conversation(monkeypatch, capsys):
    requests = await run_example("A conversation", ["Kona.", "Hawaii."], monkeypatch)
    assert "Kona." in str(requests[1]["messages"])
    assert capsys.readouterr().out == "Kona.\nHawaii.\n"


async def test_structured_output(monkeypatch, capsys):
    script = [call("StructuredOutput", item="cups", count=count) for count in ("a dozen", 12)]
    await run_example("Structured output", script, monkeypatch)
    assert capsys.readouterr().out == "item='cups' count=12\n"


async def test_subagents(monkeypatch, capsys):
    script = [
        call("Agent", subagent_type="buyer", prompt="Check north."),
        call("mcp__shop__order", supplier="north"),
        call("mcp__shop__price", supplier="north"),
        "North asks 14 euros.",
        call("mcp__shop__order", supplier="north"),
        "It is ordered.",
    ]
    requests = await run_example("Subagents", script, monkeypatch)
    buyers_order, price, report, parents_order = (last_result(r) for r in requests[2:])
    assert "haiku" in requests[1]["model"]
    assert "denied" in buyers_order and "14 euros" in price
    assert "North asks 14 euros." in report and "Ordered from north." in parents_order
    assert capsys.readouterr().out == "Buyer completed: North asks 14 euros.\nIt is ordered.\n"


async def test_skills(monkeypatch, capsys):
    folder = trio.Path(".claude/skills/refunds")
    await folder.mkdir(parents=True)
    await (folder / "SKILL.md").write_text(example("agent.md", "Skills", "markdown"))
    script = [call("Skill", skill="refunds"), "Sorry."]
    first, second = await run_example("Skills", script, monkeypatch)
    assert "wants money back" in str(first) and "five days" not in str(first)
    assert "five days" in last_result(second)
    assert capsys.readouterr().out == "Sorry.\n"


async def test_web_search_and_fetch(monkeypatch, capsys):
    script = [
        call("WebSearch", query="python"),
        searched("It has a new release."),
        call("WebFetch", url="https://example.com/", prompt="What is new?"),
        "A release.",
    ]
    requests = await run_example("Web search and fetch", script, monkeypatch)
    assert "It has a new release. [1]" in last_result(requests[2])
    assert "Permission" in last_result(requests[3])
    assert capsys.readouterr().out == "A release.\n"
