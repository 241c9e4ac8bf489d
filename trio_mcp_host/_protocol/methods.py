"""This module has one function for each kind of request that a caller can make.

Each returns repaired JSON with the protocol's field names, or raises `Fault`. The arguments, the
parameters and `origin.meta` must be plain JSON that nobody changes afterwards.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from .._json import JsonObject
from .._jsonrpc.codes import METHOD_NOT_FOUND
from .._jsonrpc.failures import ErrorReply, Fault
from . import repair, shapes
from .envelope import LEGACY, finished
from .origin import Origin
from .paging import read_pages
from .session import Session
from .tasks import Task

T = TypeVar("T")

_CALLS_AS_TASKS = ("tasks", "requests", "tools", "call")


async def call_tool(
    session: Session, tool: str, arguments: JsonObject, origin: Origin
) -> JsonObject:
    """Call a tool, following it to its end if the server runs it as a task.

    The result always has `content`, a list of valid blocks, and a boolean `isError`.
    """
    params = {"name": tool, "arguments": arguments}
    if tool in session.task_only_tools and session.agreement.offers(*_CALLS_AS_TASKS):
        result = finished(await Task(session, origin).begin(params))
    else:
        result = await session.request("tools/call", params, origin)
        if result.get("resultType") == "task":
            result = await Task(session, origin).follow(result)
        if "resultType" in result:
            finished(result)
    return repair.usual_call_result(result) or await repair.call_result(result)


async def read_resource(session: Session, uri: str, origin: Origin) -> JsonObject:
    result = await session.request("resources/read", {"uri": _text("uri", uri)}, origin)
    return await repair.resource_result(finished(result), uri)


async def get_prompt(
    session: Session, name: str, arguments: Mapping[str, str], origin: Origin
) -> JsonObject:
    texts = {key: _text(f"argument {key!r}", value) for key, value in arguments.items()}
    params = {"name": _text("name", name), "arguments": texts}
    result = await session.request("prompts/get", params, origin)
    return await repair.prompt_result(finished(result))


async def list_resources(session: Session, origin: Origin) -> list[JsonObject]:
    return await _list(session, "resources/list", "resources", shapes.RESOURCE, origin)


async def list_resource_templates(session: Session, origin: Origin) -> list[JsonObject]:
    method = "resources/templates/list"
    return await _list(session, method, "resourceTemplates", shapes.TEMPLATE, origin)


async def list_prompts(session: Session, origin: Origin) -> list[JsonObject]:
    return await _list(session, "prompts/list", "prompts", shapes.PROMPT, origin)


async def complete(session: Session, params: JsonObject, origin: Origin) -> JsonObject:
    """Return the result's `completion` object. It is empty if the server has no completion."""
    found = None
    # The first revision has completion, but no capability for it.
    if session.agreement.offers("completions") or session.agreement.version == LEGACY[0]:
        try:
            result = await session.request("completion/complete", params, origin)
            found = finished(result).get("completion")
        except ErrorReply as reply:
            if reply.code != METHOD_NOT_FOUND:
                raise
    return repair.completion(found)


async def request(
    session: Session, method: str, params: JsonObject | None, origin: Origin
) -> JsonObject:
    """Send any other request, and return its result as the server sent it.

    The result's type is not checked if the application declares extensions, which may add types.
    """
    result = await session.request(method, params, origin)
    return result if session.link.options.extensions else finished(result)


async def list_all(
    session: Session, method: str, key: str, read: Callable[[object], T], origin: Origin
) -> list[T]:
    """Return the entries of all pages that `read` accepts, or none if the method is unknown."""
    try:
        fetch = partial(request, session, method, origin=origin)
        return (await read_pages(session.link.endpoint, fetch, key, read))[0]
    except ErrorReply as reply:
        if reply.code != METHOD_NOT_FOUND:
            raise
        return []


async def _list(
    session: Session, method: str, key: str, shape: shapes.Shape, origin: Origin
) -> list[JsonObject]:
    if not session.agreement.offers(method.partition("/")[0]):
        return []
    return await list_all(session, method, key, partial(shape, drop_invalid=True), origin)


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        cause = f"its {what} must be a string, not of the type {type(value).__name__}"
        raise Fault(cause, kind="bad-request", may_have_run=False)
    return value
