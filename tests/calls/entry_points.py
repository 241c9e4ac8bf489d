"""Every way to make a call, behind one interface, so that one suite can test them all."""

import contextlib
import json

import attrs
import trio

from tests.gateway.clients import ASKABLE, connect
from tests.support.agents import converse
from tests.support.played_server import LEGACY, MODERN
from trio_mcp_host import (
    HostError,
    PermissionResultAllow,
    PermissionResultDeny,
    open_gateway,
)
from trio_mcp_host.testing import tool_call

GATEWAYS = ("gateway 2025", "gateway 2026", "gateway with search")
WITH_RULES = ("query", *GATEWAYS)  # `Host.call_tool` is the application's own, and has none.
ALL = ("host", *WITH_RULES)


@attrs.frozen
class Outcome:
    text: str
    is_error: bool = False


@contextlib.asynccontextmanager
async def enter(kind, host, *, denied=(), person=None):
    """`await person(arguments)` says whether a call that needs consent may run."""
    if kind == "host":
        yield ByHost(host)
    elif kind == "query":
        yield ByQuery(host, denied, person)
    else:
        search, revision = kind == GATEWAYS[2], LEGACY if kind == GATEWAYS[0] else MODERN
        async with (
            open_gateway(host, disallowed_tools=denied, search=search) as gateway,
            by_client(gateway, revision, person, search) as entry,
        ):
            yield entry


@contextlib.asynccontextmanager
async def by_client(gateway, revision, person, search=False):
    async with (
        connect(gateway, revision, ASKABLE if person else None) as client,
        trio.open_nursery() as nursery,
    ):
        entry = ByGateway(client, person, search)
        nursery.start_soon(entry.answer_requests)
        yield entry
        nursery.cancel_scope.cancel()


@attrs.frozen
class ByHost:
    host: object

    async def call(self, name, /, **arguments):
        try:
            result = await self.host.call_tool(f"mcp__{name}", arguments)
        except HostError as error:
            return Outcome(str(error), is_error=True)
        return Outcome(result.content[0].text, result.is_error)


@attrs.frozen
class ByQuery:
    host: object
    denied: tuple
    person: object

    async def _can_use_tool(self, name, arguments, context):
        return PermissionResultAllow() if await self.person(arguments) else PermissionResultDeny()

    async def _use(self, call):
        run = await converse(
            call,
            host=self.host,
            permission_mode="bypassPermissions",
            disallowed_tools=list(self.denied),
            can_use_tool=self.person and self._can_use_tool,
        )
        return Outcome(run.texts[0], run.errors[0])

    async def call(self, name, /, **arguments):
        return await self._use(tool_call(f"mcp__{name}", **arguments))

    async def read(self, server, uri):
        return await self._use(tool_call("ReadMcpResourceTool", server=server, uri=uri))


@attrs.frozen
class ByGateway:
    client: object
    person: object
    search: bool

    async def _answer(self, question):
        arguments = json.loads(question["params"]["message"].partition(" to run with ")[2])
        return {"action": "accept" if await self.person(arguments) else "decline"}

    async def answer_requests(self):
        async def reply(request):
            await self.client.write(id=request["id"], result=await self._answer(request))

        async with trio.open_nursery() as nursery:
            async for message in self.client.unasked:
                if message["method"] == "elicitation/create":
                    nursery.start_soon(reply, message)

    async def request(self, method, key, **params):
        reply = await self.client.reply(method, **params)
        while asked := reply.get("result", {}).get("inputRequests"):
            answers = {name: await self._answer(question) for name, question in asked.items()}
            state = reply["result"]["requestState"]
            reply = await self.client.reply(
                method, **params, requestState=state, inputResponses=answers
            )
        if "error" in reply:
            return Outcome(reply["error"]["message"], is_error=True)
        first = reply["result"][key][0]
        return Outcome(first.get("content", first)["text"], reply["result"].get("isError", False))

    async def call(self, name, /, **arguments):
        if self.search:
            name, arguments = "call_tool", {"name": name, "arguments": arguments}
        return await self.request("tools/call", "content", name=name, arguments=arguments)

    async def read(self, server, uri):
        return await self.request("resources/read", "contents", uri=f"mcp://{server}/{uri}")

    async def prompt(self, name):
        return await self.request("prompts/get", "messages", name=name)
