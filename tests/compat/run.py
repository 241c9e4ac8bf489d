"""Run one program against `claude_agent_sdk` and against this package, and compare what it sees.

    python tests/compat/run.py [--peer-python PATH] [SCENARIO ...]

The two runs differ in the import alone. Both are confined, and talk to the same mock of the model.
`observe` is where the differences are set aside that docs/migrating.md and
docs/evidence/conformance.md list.
"""

import argparse
import difflib
import json
import shutil
import sys
from pathlib import Path

import trio

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from tests.support.confine import confine, peer_env  # noqa: E402
from tests.support.model_api import call, mock_api  # noqa: E402

DEADLINE = 120
OURS = "trio_mcp_host.aio"


def add(a):
    return call("mcp__calc__add", a=a, b=2)


def divide(b):
    return call("mcp__calc__divide", a=1, b=b)


def answer(total):
    return call("StructuredOutput", sum=total)


SHOUT = call("mcp__words__shout", text="hi")
DELEGATE = call(
    "Agent", description="Add up", prompt="Add.", subagent_type="adder", run_in_background=False
)
SUBAGENT = [["Adding.", add(1)], "It is three."]

# What the model says, for each function of program.py.
SCENARIOS = {
    "stdio": [SHOUT, call("mcp__words__refuse"), ["Two at once.", SHOUT, SHOUT], "Done."],
    "in_process": [add(1), add("x"), divide(0), divide(1), call("mcp__calc__absent"), "Done."],
    "failed_server": [SHOUT, "Done."],
    "file_server": [SHOUT, "Done."],
    "denied": [add(1), "Done."],
    "can_use_tool": [add(1), add(5), "Done."],
    "max_turns": [add(1), add(2), add(3), "Done."],
    "conversation": [SHOUT, "One.", "Two."],
    "hooks": [add(1), add(5), divide(1), "Done."],
    "resume": [add(1), "One.", "Two.", "Three."],
    "skill": [*(call("Skill", skill=name) for name in ("tides", "moons", "absent")), "Done."],
    "subagent": [DELEGATE, "Done."],
    "deferral": [add(1), "Done."],
    "steering": [add(1), "Done.", "A prompt of its own."],
    "cost": [add(1), "Done."],
    "structured_output": [add(1), answer("three"), answer(3), "Done."],
}

# Each package words its own errors. These are the program's or its server's, and must arrive.
OWN_WORDS = ("not today", "Division by zero", "out of order", "Too large.")
SKILL_WORDS = ("All about tides.", "Count the tides.", "All about moons.", "Count the moons.")


def pick(record, *keys):
    return {key: record.get(key) for key in keys}


def observe(record):
    """The facts in one line of the program's output that the two packages must agree on."""
    match record:
        case {"is": "SystemMessage", "subtype": "init", "data": data}:
            yield {
                "is": "init",
                "servers": sorted((s["name"], s["status"]) for s in data["mcp_servers"]),
                "tools": sorted(name for name in data["tools"] if name.startswith("mcp__")),
                "permissionMode": data["permissionMode"],
            }
        case {"is": "SystemMessage", "subtype": "permission_denied" | "steering"}:
            pass
        case {"is": "AssistantMessage" | "UserMessage"}:
            for block in record["content"]:
                block.pop("signature", None)  # It signs each package's own system prompt.
                if block.get("is_error"):
                    words = [text for text in OWN_WORDS if text in str(block["content"])]
                    block = block | {"content": [type(block["content"]).__name__, *words]}
                yield {"in": record["is"], **block}
        case {"is": "ResultMessage"}:
            facts = pick(record, "is", "subtype", "is_error", "stop_reason", "terminal_reason")
            facts |= pick(record, "result", "permission_denials", "deferred_tool_use")
            yield facts | pick(record["usage"], "input_tokens", "output_tokens")
        case {"is": "status"}:
            for server in sorted(record["mcpServers"], key=lambda server: server["name"]):
                facts = pick(server, "name", "status", "scope")
                facts["has_error"] = bool(server.get("error"))
                facts["tools"] = [pick(t, "name", "annotations") for t in server.get("tools", [])]
                connected = server["status"] == "connected"
                yield facts | pick(server, "serverInfo") if connected else facts
        case _:
            yield record


async def run(python, package, scenario):
    def model(request):
        turns = SUBAGENT if "You add." in json.dumps(request.get("system")) else SCENARIOS[scenario]
        return turns[sum(m["role"] == "assistant" for m in request["messages"])]

    async with mock_api(model, strict=package == OURS) as api:
        env = peer_env(api.url)
        program = trio.Path(env["HOME"], "program.py")
        source = await trio.Path(HERE, "program.py").read_text()
        await program.write_text(source.replace("from claude_agent_sdk", f"from {package}"))
        shutil.copy(HERE / "server.py", env["HOME"])
        with trio.fail_after(DEADLINE):
            done = await trio.run_process(
                [python, program, scenario],
                env=env,
                cwd=env["HOME"],
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
    if done.returncode or not api.requests or api.refusals:
        sys.exit(f"{scenario} failed with {package}: {api.refusals}\n{done.stderr.decode()}")
    records = [*map(json.loads, done.stdout.splitlines())]
    if scenario == "steering":
        records += [{"is": "sent", "joined": "Be brief." in str(sent)} for sent in api.requests]
    if scenario == "skill":
        for sent in map(json.dumps, api.requests):
            records.append({"is": "sent", "words": [text for text in SKILL_WORDS if text in sent]})
    return [json.dumps(facts, sort_keys=True) for record in records for facts in observe(record)]


async def compare(peer_python, scenarios):
    agree = True
    for scenario in scenarios:
        theirs = await run(peer_python, "claude_agent_sdk", scenario)
        ours = await run(sys.executable, OURS, scenario)
        diff = list(difflib.unified_diff(theirs, ours, "claude_agent_sdk", "ours", lineterm=""))
        print(f"{scenario}:", "differs" if diff else f"{len(ours)} observations agree", flush=True)
        if diff:
            print(*diff, sep="\n")
            agree = False
    return agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare this package with claude_agent_sdk.")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument(
        "--peer-python", default=sys.executable, help="a Python with claude-agent-sdk"
    )
    args = parser.parse_args()
    if unknown := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario named {', '.join(sorted(unknown))}")
    confine()
    peer_python = Path(args.peer_python).absolute()
    sys.exit(0 if trio.run(compare, peer_python, args.scenarios or SCENARIOS) else 1)
