"""A server built with the `mcp` package, which speaks both eras. Run it as a script."""

import warnings
from typing import Annotated

import mcp_types as types
import pydantic
from mcp.server.mcpserver import Context, Elicit, ListRoots, MCPServer, Resolve, Sample

server = MCPServer("package", version="1.2", instructions="Adds and asks.")


class Person(pydantic.BaseModel):
    name: str


def ask_user() -> Elicit[Person]:
    return Elicit("Who are you?", Person)


def ask_model() -> Sample:
    question = types.TextContent(type="text", text="Say something.")
    return Sample([types.SamplingMessage(role="user", content=question)], max_tokens=9)


def ask_roots() -> ListRoots:
    return ListRoots()


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def greet(person: Annotated[Person, Resolve(ask_user)]) -> str:
    return f"Hello, {person.name}"


@server.tool()
def quote(answer: Annotated[types.CreateMessageResult, Resolve(ask_model)]) -> str:
    return answer.content.text


@server.tool()
def roots(answer: Annotated[types.ListRootsResult, Resolve(ask_roots)]) -> str:
    return " ".join(str(root.uri) for root in answer.roots)


@server.tool()
def capabilities(context: Context) -> str:
    return " ".join(sorted(context.client_capabilities.model_dump(exclude_none=True)))


@server.tool()
async def work(context: Context) -> str:
    for step in (1, 2):
        await context.report_progress(step, 2, f"step {step}")
    with warnings.catch_warnings(action="ignore"):  # Logging is deprecated, but still in use.
        await context.warning("nearly done")
    return "done"


@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "new", name="sprout")
    if context.protocol_version == "2026-07-28":
        await context.notify_tools_changed()
    else:
        await context.session.send_tool_list_changed()
    return "grown"


@server.resource("note://motto")
def motto() -> str:
    return "Look first."


@server.resource("note://shout/{word}")
def shout(word: str) -> str:
    return word.upper()


@server.prompt()
def review(topic: str) -> str:
    return f"Review {topic}."


if __name__ == "__main__":
    server.run()
