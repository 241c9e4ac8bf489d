"""A web service in which many users share one host, each with a token of their own.

    pip install hypercorn starlette
    echo '{"alices-key": {"name": "alice", "mail_token": "..."}}' > users.json
    python service.py FOLDER https://mail.example/mcp users.json
    curl -N -H "Authorization: Bearer alices-key" -d "What is in here?" 127.0.0.1:8000/ask
    curl -H "Authorization: Bearer alices-key" 127.0.0.1:8000/waiting
    curl -N -H "Authorization: Bearer alices-key" -X POST 127.0.0.1:8000/approve/CONVERSATION/CALL

Everybody can read FOLDER. Each user reaches the mail server with that user's own token, and a call
that may change something there waits for that user's approval. The audit log goes to stdout, a line
of JSON for each call. docs/service.md explains it all.
"""

import argparse
import contextvars
import functools
import hashlib
import json
import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from trio_mcp_host import (
    AgentOptions,
    HookMatcher,
    Host,
    HostError,
    HostOptions,
    PermissionResult,
    PermissionResultAllow,
    PermissionResultDefer,
    PermissionResultDeny,
    ResultMessage,
    SDKSessionInfo,
    SqliteSessionStore,
    StdioServer,
    StreamEvent,
    ToolPermissionContext,
    delete_session_via_store,
    get_session_info_from_store,
    list_sessions_from_store,
    open_host,
    query,
)

FILES = Path(__file__).parent / "servers" / "files.py"
CARD_NUMBER = re.compile(r"\b\d{4}(?:[ -]?\d{4}){3}\b")
MAX_QUESTION_BYTES = 4096
MAX_QUESTIONS_EACH = 4  # At once, for one user.
MAX_AUDIT_BACKLOG = 10_000
REQUEST_SECONDS = 120

user_name = contextvars.ContextVar[str]("user_name")


class User:
    def __init__(self, state: Path, name: str, mail_token: str) -> None:
        self.name = name
        self.mail_token = mail_token
        self.store = SqliteSessionStore(state / "conversations.sqlite3")
        # Conversations are filed by folder, so no user can list or resume another's.
        self.folder = state.absolute() / digest(name).hex()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.open_questions = 0


def digest(key: str) -> bytes:
    """Keys are looked up by their digest, so that the time a lookup takes gives no key away."""
    return hashlib.sha256(key.encode()).digest()


# Hooks. They run in the task of the request, so `user_name` is the caller's.


def hide_cards(text: str) -> str:
    return CARD_NUMBER.sub("[card]", text)


async def redact(call, tool_use_id, context):
    output: Any = call.get("tool_response")
    if output is None:
        output = hide_cards(call["error"])
    else:
        output = [b | {"text": hide_cards(b["text"])} if "text" in b else b for b in output]
    return {"hookSpecificOutput": {"updatedToolOutput": output}}


async def audit(lines: trio.MemorySendChannel[str], call, tool_use_id, context):
    outcome = "cancelled" if call.get("is_interrupt") else "failed" if "error" in call else "ok"
    record = {"user": user_name.get(), "tool": call["tool_name"], "outcome": outcome}
    await lines.send(json.dumps(record | {"input": hide_cards(json.dumps(call["tool_input"]))}))
    return {}


async def write_log(lines: trio.MemoryReceiveChannel[str]) -> None:
    async for line in lines:
        await trio.to_thread.run_sync(functools.partial(print, line, flush=True))


# One request


async def no_prompt() -> AsyncIterator[Any]:
    """An empty stream of prompts. With `resume`, it sends the waiting call to `decide` again."""
    return
    yield


def describe(conversation: ResultMessage | SDKSessionInfo) -> dict[str, Any]:
    call = conversation.deferred_tool_use
    assert call
    return {
        "conversation": conversation.session_id,
        "call": call.id,
        "tool": call.name,
        "input": call.input,
    }


class StreamedAnswer(Response):
    """Server-sent events, written by a coroutine.

    A `StreamingResponse` wants a generator, and a generator must not yield inside `query()`.
    """

    def __init__(
        self,
        host: Host,
        mail_url: str,
        user: User,
        question: str | None = None,
        resume: str | None = None,
        answers: dict[str, PermissionResult] | None = None,
    ) -> None:
        async def decide(name: str, input: object, call: ToolPermissionContext) -> PermissionResult:
            default = PermissionResultAllow() if call.tool.read_only else PermissionResultDefer()
            return (answers or {}).pop(call.tool_use_id, default)

        super().__init__()
        mail = {"url": mail_url, "headers": {"Authorization": f"Bearer {user.mail_token}"}}
        self.options = AgentOptions(
            mcp_servers={"mail": mail},  # Private to this query.
            allowed_tools=["mcp__files"],
            can_use_tool=decide,
            session_store=user.store,
            cwd=user.folder,
            resume=resume,
            include_partial_messages=True,
            max_turns=10,
        )
        self.host, self.user, self.prompt = host, user, question or no_prompt()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.user.open_questions >= MAX_QUESTIONS_EACH:
            await PlainTextResponse("Too many questions at once.\n", 429)(scope, receive, send)
            return

        async def emit(event: str, data: object) -> None:
            body = f"event: {event}\ndata: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def cancel_when_the_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        user_name.set(self.user.name)
        self.user.open_questions += 1
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(cancel_when_the_client_leaves)
                headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await self.stream(emit)
                nursery.cancel_scope.cancel()
        finally:
            self.user.open_questions -= 1
        # Sent outside the nursery, because the server reports a finished response as a disconnect.
        await send({"type": "http.response.body"})

    async def stream(self, emit: Callable[[str, object], Awaitable[None]]) -> None:
        user = self.user
        try:
            with trio.fail_after(REQUEST_SECONDS):
                async with query(prompt=self.prompt, options=self.options, host=self.host) as run:
                    async for message in run:
                        if isinstance(message, StreamEvent):
                            if text := message.event.get("delta", {}).get("text"):
                                await emit("text", text)
                        elif not isinstance(message, ResultMessage) or message.is_error:
                            continue
                        elif message.deferred_tool_use:
                            await emit("waiting", describe(message))
                        else:
                            await emit("done", message.result or "")
                            id = message.session_id
                            await delete_session_via_store(user.store, id, user.folder)
        except (HostError, trio.TooSlowError) as error:
            # The cause may describe your own systems, so it is for your log and not for the user.
            print(f"{user.name}: {error!r}", file=sys.stderr)
            await emit("error", "The question could not be answered.")


async def for_user(
    users: dict[bytes, User], endpoint: Callable[..., Awaitable[Response]], request: Request
) -> Response:
    user = users.get(digest(request.headers.get("authorization", "").removeprefix("Bearer ")))
    if user is None:
        return PlainTextResponse("Unknown key.\n", 401, {"www-authenticate": "Bearer"})
    return await endpoint(user, request)


async def ask(host: Host, mail_url: str, user: User, request: Request) -> Response:
    body = b""
    try:
        with trio.fail_after(REQUEST_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_QUESTION_BYTES:
                    return PlainTextResponse("The question is too long.\n", 413)
    except (ClientDisconnect, trio.TooSlowError):
        return Response(status_code=408)
    if not (question := body.decode(errors="replace").strip()):
        return PlainTextResponse("The question is empty.\n", 400)
    return StreamedAnswer(host, mail_url, user, question)


async def list_waiting(user: User, request: Request) -> Response:
    stored = await list_sessions_from_store(user.store, user.folder)
    return JSONResponse([describe(each) for each in stored if each.deferred_tool_use])


async def answer_waiting_call(
    host: Host, mail_url: str, answer: PermissionResult, user: User, request: Request
) -> Response:
    id, call = request.path_params["conversation"], request.path_params["call"]
    stored = await get_session_info_from_store(user.store, id, user.folder)
    if not (stored and stored.deferred_tool_use and stored.deferred_tool_use.id == call):
        return PlainTextResponse("No such call is waiting.\n", 404)
    return StreamedAnswer(host, mail_url, user, resume=id, answers={call: answer})


def routes(host: Host, mail_url: str, users: dict[bytes, User]) -> list[Route]:
    def route(method: str, path: str, endpoint: Callable[..., Any], *arguments: object) -> Route:
        bound = functools.partial(endpoint, *arguments)
        return Route(path, functools.partial(for_user, users, bound), methods=[method])

    yes, no = PermissionResultAllow(), PermissionResultDeny(message="The user declined this call.")
    return [
        route("POST", "/ask", ask, host, mail_url),
        route("GET", "/waiting", list_waiting),
        route(
            "POST", "/approve/{conversation}/{call:path}", answer_waiting_call, host, mail_url, yes
        ),
        route(
            "POST", "/decline/{conversation}/{call:path}", answer_waiting_call, host, mail_url, no
        ),
    ]


# The service


async def main(args: argparse.Namespace, users: dict[bytes, User]) -> None:
    lines, backlog = trio.open_memory_channel[str](MAX_AUDIT_BACKLOG)
    after = [HookMatcher(hooks=[redact, functools.partial(audit, lines)])]
    options = HostOptions(
        mcp_servers={"files": StdioServer(sys.executable, [FILES, args.folder])},
        strict_mcp_config=True,
        hooks={"PostToolUse": after, "PostToolUseFailure": after},
    )
    config = hypercorn.Config.from_mapping(
        bind=f"127.0.0.1:{args.port}", graceful_timeout=args.grace, loglevel="WARNING"
    )
    # These blocks end from the inside out: the requests, then the servers, and last the log.
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as log:
            log.start_soon(write_log, backlog)
            async with lines, open_host(options) as host, trio.open_nursery() as web:
                app = Starlette(routes=routes(host, args.mail_url, users))
                stop: Any = signals.__anext__
                serve = functools.partial(hypercorn.trio.serve, shutdown_trigger=stop)
                [url] = await web.start(serve, app, config)
                print("Listening on", url, file=sys.stderr, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("mail_url")
    parser.add_argument("users", type=Path)
    parser.add_argument("--state", type=Path, default="state", help="a folder for conversations")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--grace", type=float, default=20, help="seconds for open requests to end")
    args = parser.parse_args()
    listed = json.loads(args.users.read_bytes())
    trio.run(main, args, {digest(key): User(args.state, **its) for key, its in listed.items()})
