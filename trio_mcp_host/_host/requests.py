"""This module sends one request to a supervised server, within the call's deadline.

The deadline includes any wait for the server to connect. A request is sent a second time only if
the first connection certainly did not deliver it. Here a `Fault` from the lower layers becomes the
public `CallError`.

In these functions `what` names the request at the start of an error message, as in "Tool 'echo'",
and `waited` is the number of seconds of the deadline that have been used already.
"""

import json
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import attrs
import trio

from .._errors import CallError, CallTimeoutError
from .._failure import Failure
from .._jsonrpc.failures import AuthNeeded, ConnectionLost, Fault, Silence
from .._jsonrpc.peer import Delivery
from .._protocol.session import Session
from .._tools.catalogue import Catalogue
from .supervisor import Supervisor

T = TypeVar("T")

MAX_DATA_SHOWN = 2000

_CONNECTING = "the server was still connecting"


async def request(
    server: Supervisor,
    what: str,
    action: Callable[[Session], Awaitable[T]],
    delivery: Delivery,
    waited: float = 0.0,
    *,
    is_call: bool = True,
) -> T:
    """Wait for the server's session, and return `action(session)`. Raises `CallError`.

    `delivery` must be the one that `action` sends with. After a timeout it says whether the request
    had left. With `is_call` false, the request does not reset the server's idle time.
    """
    if not (session := server.session):
        await server.load_modules()
    server.begin_request()
    try:
        with trio.CancelScope(relative_deadline=max(server.call_timeout - waited, 0)):
            for tries_left in (1, 0):
                session = session or server.session or await _wait_for_session(server, what)
                try:
                    result = await action(session)
                except Fault as fault:
                    # Try the next connection only if this one certainly did not send the request.
                    undelivered = isinstance(fault, ConnectionLost) and not fault.may_have_run
                    if not (undelivered and tries_left) or isinstance(fault, AuthNeeded):
                        raise await _error(server, what, fault, session) from None
                    session = None
                else:
                    server.has_answered = True
                    return result
    finally:
        server.end_request(is_call=is_call)
    if delivery.may_have_run:
        raise _timeout(server, what, "it may have run", may_have_run=True)
    raise _timeout(server, what, "it had not been sent" if session else _CONNECTING)


async def wait_for_tools(server: Supervisor, what: str, waited: float) -> float:
    """Wait until the server is connected and its list is current. Returns the seconds taken."""
    await server.load_modules()
    began = trio.current_time()
    with trio.move_on_at(began + server.call_timeout - waited):
        (await _wait_for_session(server, what)).expire_tools()
        await server.wait_refreshed(needed=True)
        return trio.current_time() - began
    raise _timeout(server, what, _CONNECTING)


async def wait_until_listed(
    catalogue: Catalogue, name: str, owners: Iterable[Supervisor], waited: float
) -> float:
    """Wait for the servers in `owners` that may yet list the tool `name`.

    Returns `waited` plus the time that this took. If no server has the tool and one of them could
    not be asked, this raises the `CallError` that says why.
    """
    failure = None
    for server in sorted(owners, key=lambda server: -len(server.config.name)):
        if not catalogue.find(name):
            began = trio.current_time()
            try:
                waited += await wait_for_tools(server, f"Tool {name[:200]!r}", waited)
            except CallError as error:
                failure, waited = error, waited + trio.current_time() - began
    if failure and not catalogue.find(name):
        raise failure
    return waited


async def next_session(server: Supervisor, what: str) -> Session:
    """Wait for the server's next connection, on which to follow a long-running task."""
    return await _wait_for_session(server, what, has_begun=True)


def _timeout(
    server: Supervisor, what: str, fate: str, *, may_have_run: bool = False
) -> CallTimeoutError:
    name, cause = server.config.name, f"timed out after {server.call_timeout:g} s"
    return CallTimeoutError(
        f"{what} on server {name!r} {cause}; {fate}",
        server=name,
        may_have_run=may_have_run,
        failure=Failure(kind="timeout", cause=f"it {cause}"),
    )


async def _wait_for_session(server: Supervisor, what: str, *, has_begun: bool = False) -> Session:
    status = await server.wait_settled()
    if session := server.session:
        return session
    state = "is closed" if server.is_retired else f"has the status {status.status}"
    cause = f": {_without_output(status.failure)}" if status.failure else ""
    fate = "was left running as a task" if has_begun else "did not run"
    message = f"{what} {fate}, as server {status.name!r} {state}{cause}"
    failure = status.failure or Failure(kind="closed", cause=f"it {state}")
    raise _noting_output(
        CallError(message, server=status.name, may_have_run=has_begun, failure=failure)
    )


async def _error(server: Supervisor, what: str, fault: Fault, session: Session) -> CallError:
    """Build the `CallError` for a fault, with secrets masked."""
    if isinstance(fault, AuthNeeded):
        server.note_challenge(fault)
        # The status should be `needs-auth` before the caller gets the error.
        await server.wait_settled()
    failure = server.explain(fault, session if isinstance(fault, ConnectionLost) else None)
    fate = "" if failure.code else " and may have run" if fault.may_have_run else " and did not run"
    message = f"{what} on server {server.config.name!r} failed{fate}: {_without_output(failure)}"
    if failure.data is not None:  # The data often names the argument that a model has to correct.
        message += f" (data: {json.dumps(failure.data, ensure_ascii=False)[:MAX_DATA_SHOWN]})"
    error = (CallTimeoutError if isinstance(fault, Silence) else CallError)(
        message,
        server=server.config.name,
        may_have_run=fault.may_have_run,
        failure=failure,
    )
    return _noting_output(error)


def _without_output(failure: Failure) -> str:
    """Describe a failure without the server's stderr and stdout.

    An error's text reaches models and gateway clients, and the output may quote another user's
    call.
    """
    return str(attrs.evolve(failure, stderr="", stdout=""))


def _noting_output(error: CallError) -> CallError:
    """Add the server's output as a note, which shows in a traceback but not in `str(error)`."""
    if output := error.failure.stderr or error.failure.stdout:
        error.add_note(f"Its {'stderr' if error.failure.stderr else 'output'} ends:\n{output}")
    return error
