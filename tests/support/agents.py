"""Shorthands for tests that drive hosts and agents on fakes."""

import json

import trio

from trio_mcp_host import AgentOptions, ResultError, UserMessage, query, tool
from trio_mcp_host.testing import FakeServer, ScriptedModel


def constant(name, reply="ok", *, schema=None, **annotations):
    """A tool that always gives `reply`."""

    async def handler(arguments):
        return reply

    return tool(name, f"The {name} tool.", schema or {"type": "object"}, annotations)(handler)


class Raw(FakeServer):
    """Lists and answers exactly what it is given."""

    def __init__(self, entries, result=None):
        super().__init__([])
        self._replies = {"tools/list": {"tools": entries}, "tools/call": result or {}}

    async def _answer(self, method, params, send):
        if method in self._replies:
            return json.loads(json.dumps(self._replies[method]))
        return await super()._answer(method, params, send)


class Transcript(list):
    """A query's messages, with the model that it ran on."""

    @property
    def init(self):
        return self[0].data

    @property
    def result(self):
        return self[-1]

    @property
    def outcomes(self):
        return [b for message in self if isinstance(message, UserMessage) for b in message.content]

    @property
    def texts(self):
        return [
            o.content if isinstance(o.content, str) else o.content[0]["text"] for o in self.outcomes
        ]

    @property
    def errors(self):
        return [bool(outcome.is_error) for outcome in self.outcomes]

    def offered(self, turn):
        return [definition["name"] for definition in self.model.requests[turn].tools]


async def converse(*turns, host=None, **options):
    """Run a query whose model gives `turns` and then a last word. Its `ResultError` is kept."""
    transcript = Transcript()
    transcript.model = ScriptedModel([*turns, "Done."])
    transcript.error = None
    options = AgentOptions(model=transcript.model, **options)
    try:
        async for message in query(prompt="Go.", options=options, host=host):
            transcript.append(message)
    except ResultError as error:
        transcript.error = error
    return transcript


def drain(changes):
    """The statuses that a watcher has waiting."""
    seen = []
    while True:
        try:
            seen.append(changes.receive_nowait().status)
        except trio.WouldBlock:
            return seen
