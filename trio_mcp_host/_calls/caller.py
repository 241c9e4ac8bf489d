"""Who is calling, and what they are calling."""

import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import attrs

from .._concurrency import context_key
from .._errors import CallError
from .._failure import Failure
from .._host.fleet import Fleet
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .._jsonrpc.peer import OnProgress
from .._policy.policy import Policy
from .._protocol.origin import Answerer
from .._tools.info import ToolInfo
from .hook_outputs import HookAnswer
from .hooks import Hooks
from .restarts import Restarts

_NO_LOCK = contextlib.nullcontext()


class Denied(CallError):
    """A rule, a hook or a person kept a call from running."""

    denial: JsonObject  # As an entry of `ResultMessage.permission_denials`.
    interrupt = False  # Whether the caller's other work should end too.


class Deferred(Denied):
    """A hook or a person will answer later. For a caller that cannot wait, that is a refusal."""

    call: "Call"


_Refusal = TypeVar("_Refusal", bound=Denied)


class Call(NamedTuple):
    """One call, as far as it has come along the path. A step that changes it makes a new one."""

    name: str  # A server's tool goes by its issued name.
    # What the policy judges: a server's tool, a local tool, or for a local tool that reads from a
    # server, `whole_server`.
    tool: ToolInfo
    server: Supervisor | None
    arguments: JsonObject  # Nobody else holds this object.
    id: str
    waited: float = 0.0  # How much of the deadline has gone on waiting for the server's tools.
    is_local: bool = False
    hooks_said: HookAnswer = HookAnswer()  # The `PreToolUse` hooks.
    is_approved: bool = False  # With these arguments, and for this definition of the tool.
    within: str = ""  # The id of the call that makes this one; see `LocalTool.makes_calls`.
    # The start of the arguments as a program wrote them. A hook may add secrets to `arguments`.
    excerpt: str = ""
    renamed: str = ""  # The id for hooks and approvals, if that must differ from `id`.
    # If it was deferred, the arguments that it was shown with. They run unless a hook gives others.
    waited_with: JsonObject | None = None
    # Awaited once the call is permitted, before `Caller.on_start`. It may raise `Denied`.
    on_permitted: "Callable[[Call], Awaitable[None]] | None" = None

    def __repr__(self) -> str:
        return f"<Call {self.name}>"

    @property
    def shown_id(self) -> str:
        return self.renamed or self.id

    def denied(self, message: str, *, interrupt: bool = False) -> Denied:
        error = self._refusal(Denied, message)
        error.interrupt = interrupt
        return error

    def deferred(self, reason: str = "") -> Deferred:
        why = f" ({reason})" if reason else ""
        error = self._refusal(
            Deferred,
            f"{self.name} did not run: it needs an approval that comes later{why}. Only a call "
            "that the main agent makes directly can wait for one.",
        )
        error.call = self
        return error

    def _refusal(self, kind: type[_Refusal], message: str) -> _Refusal:
        failure = Failure(kind="blocked", cause=message)
        error = kind(message, server=self.tool.server, may_have_run=False, failure=failure)
        error.denial = {
            "tool_name": self.name,
            "tool_use_id": self.id,
            "tool_input": self.arguments,
        }
        return error


class Allow(NamedTuple):
    arguments: JsonObject | None = None  # To run with, in place of the call's own.


class Deny(NamedTuple):
    message: str
    interrupt: bool = False  # Whether the caller's other work should end too.


class Defer(NamedTuple):
    """The answer comes later, perhaps in another process."""


@attrs.frozen(slots=False)
class Approver:
    """Decides the calls that the policy leaves open: the `PermissionRequest` hooks, then `ask`."""

    ask: Callable[[Call], Awaitable[Allow | Deny | Defer]] | None
    # Held while a question is open. With a lock, a person gets one question at a time.
    turn: contextlib.AbstractAsyncContextManager[object] = _NO_LOCK


class User(NamedTuple):
    """Whom a request is made for."""

    identity: object  # A server's question goes to a caller only if no other identity could own it.
    share: Hashable  # Requests with the same share take one turn at a server's connections.


ANYBODY = User(None, None)  # For a request on which nothing depends on its user.


class Instances(Protocol):
    """The servers that are run for one caller alone; see `_host/instances.py`."""

    @property
    def fleet(self) -> Fleet:
        """The host as that caller has it now."""

    def own(self, server: Supervisor) -> Supervisor:
        """The caller's instance, which this may start, or `server` if that is shared.

        Raises `CallError` if there is no room for another.
        """


@attrs.frozen(kw_only=True, slots=False)  # Quicker to make, and the gateway makes one per request.
class Caller:
    """A conversation, a client of the gateway, or the application itself."""

    hooks: Hooks
    policy: Policy = attrs.field(factory=Policy)
    user: User | None = None  # `None` where the entry point cannot say; see `guess_user`.
    approver: Approver | None = None
    answerers: Mapping[str, Answerer] = attrs.field(factory=dict)  # For a server's questions.
    # Awaited once a call is permitted, and before it runs. If this raises, the call does not run.
    on_start: Callable[[Call], Awaitable[None]] | None = None
    # Told of each call's result or exception, and of how many seconds it took. It must not raise.
    on_end: Callable[[Call, JsonObject | BaseException, float], None] | None = None
    restarts: Restarts | None = None  # For a model. An application can watch the statuses.
    instances: Instances | None = None
    # Whether a server that needs a login is tried again if a token has been stored since.
    retries_logins: bool = False
    on_progress: OnProgress | None = None
    meta: JsonObject | None = attrs.field(default=None, repr=False)  # Sent as `_meta`.
    extensions: Mapping[str, JsonObject | None] | None = None  # As in `Origin`.
    asks_together: bool = False  # Likewise.

    @property
    def has_someone_to_ask(self) -> bool:
        approver = self.approver
        return bool(approver and (approver.ask or self.hooks.matching("PermissionRequest")))


def guess_user(fleet: Fleet, answerers: Mapping[str, Answerer]) -> User:
    """The user of a call from the current task, where the application has not named one.

    An application tells its users apart by child hosts, by callbacks or by context variables.
    Calls count as one user's only if they are on the same host, and bring equal callbacks or,
    having none, equal context variables.
    """
    context = context_key(contextvars.copy_context())
    return User((fleet, answerers or context), share=fleet if fleet.parent else context)
