"""Send a catalogue of real tools to strict mocks of both model APIs: `real_tools.py DATA`.

`DATA` is the folder that docs/evidence/performance.md describes under "Tool search". This fails if
a request is refused, if a call does not reach its tool, or if search makes the first request less
than 90 % smaller.
"""

import collections
import json
import sys
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.agents import Raw
from tests.support.model_api import call, mock_api
from trio_mcp_host import AgentOptions, HostOptions, open_host, query
from trio_mcp_host.models import AnthropicModel, OpenAIModel

CLIENTS = {
    "Anthropic": lambda env: AnthropicModel("mock", env=env),
    "Anthropic, native search": lambda env: AnthropicModel(
        "mock", env=env, native_tool_search=True
    ),
    "OpenAI": lambda env: OpenAIModel("mock", env=env),
}


async def first_request(host, client, *, search):
    """Return the size in bytes of the first request, then go on to load and call every tool."""
    names = list(host.tools)
    batches = [names[start : start + 10] for start in range(0, len(names), 10)]
    loads = [call("ToolSearch", query=f"select:{','.join(batch)}") for batch in batches]
    async with mock_api([*[loads] * search, list(map(call, names)), "Done."]) as api:
        options = AgentOptions(
            model=client(api.env), tool_search=search, permission_mode="bypassPermissions"
        )
        *_, results, _, _ = [m async for m in query(prompt="Go.", options=options, host=host)]
    assert not api.refusals, api.refusals
    assert [bool(result.is_error) for result in results.content] == [False] * len(names)
    return len(json.dumps(api.requests[0], ensure_ascii=False, separators=(",", ":")).encode())


async def main(lines):
    lists = collections.defaultdict(list)
    for entry in map(json.loads, lines):
        lists[entry.pop("server")].append(entry)
    servers = {name: Raw(entries) for name, entries in lists.items()}
    async with open_host(HostOptions(mcp_servers=servers, strict_mcp_config=True)) as host:
        assert len(host.tools) == len(lines)
        off = {name: await first_request(host, its, search=False) for name, its in CLIENTS.items()}
        whole = max(off.values())  # OpenAI takes only 128 tools.
        for name, client in CLIENTS.items():
            on = await first_request(host, client, search=True)
            print(f"{name}: {off[name]:,} bytes with search off, {on:,} with it on")
            assert on <= whole / 10


if __name__ == "__main__":
    trio.run(main, Path(sys.argv[1], "tools.jsonl").read_text(encoding="utf-8").splitlines())
