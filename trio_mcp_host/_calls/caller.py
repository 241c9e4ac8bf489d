"""The values that describe a tool call (`Call`) and whoever makes it (`Caller`)."""

import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import attrs

from .._context import context_key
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
    """A hook or a person will decide on the call later.

    This is a kind of `Denied`, so that a caller which cannot wait treats it as a refusal.
    """

    call: "Call"


_Refusal = TypeVar("_Refusal", bound=Denied)


class Call(NamedTuple):
    """The state of one tool call. It is immutable, so a step that changes it makes a copy."""

    name: str  # For a server's tool, the name that the host gave it, such as `mcp__db__query`.
    # What the policy judges. This is the tool itself, except that for a local tool that reads from
    # a server it is the `whole_server` entry of that server.
    tool: ToolInfo
    server: Supervisor | None
    arguments: JsonObject  # The call's own copy, which no other code can change.
    id: str
    waited: float = 0.0  # Seconds of the deadline already spent waiting for the server's tools.
    is_local: bool = False
    hooks_said: HookAnswer = HookAnswer()  # The combined answer of the `PreToolUse` hooks.
    is_approved: bool = False  # An approval covers only these arguments and this tool definition.
    within: str = ""  # The id of the outer call that made this call; see `LocalTool.makes_calls`.
    # The start of the arguments as a code-mode program wrote them. It is kept apart from
    # `arguments`, to which a hook may add secrets.
    excerpt: str = ""
    renamed: str = ""  # The id to show to hooks and approvers, if that must differ from `id`.
    # For a call that was deferred and is now resumed, the arguments that it was deferred with. The
    # call runs with these, unless a hook supplies others.
    waited_with: JsonObject | None = None
    # Awaited once the call is permitted, before `Caller.on_start`. It may raise `Denied`.
    on_permitted: "Callable[[Call], Awaitable[None]] | None" = None

    def __repr__(self) -> str:
        return f"<Call {self.name}>"

    @property
    def shown_id(self) -> str:
        return self.renamed or self.id

    def denied(self, message: str, *, interrupt: bool = False) -> Denied:
        """Return the error to raise when this call is refused."""
        error = self._refusal(Denied, message)
        error.interrupt = interrupt
        return error

    def deferred(self, reason: str = "") -> Deferred:
        """Return the error to raise when the decision on this call is put off."""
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
    """An approver's decision to let the call run."""

    arguments: JsonObject | None = None  # If set, these replace the call's arguments.


class Deny(NamedTuple):
    """An approver's decision to refuse the call."""

    message: str
    interrupt: bool = False  # Whether the caller's other work should end too.


class Defer(NamedTuple):
    """An approver's decision to answer later, perhaps in another process."""


class Approver(NamedTuple):
    """Decides the calls that need approval: first the `PermissionRequest` hooks, then `ask`."""

    ask: Callable[[Call], Awaitable[Allow | Deny | Defer]] | None
    # Entered for each question. Pass a lock so that a person gets one question at a time.
    turn: contextlib.AbstractAsyncContextManager[object] = _NO_LOCK


class User(NamedTuple):
    """The user on whose behalf a request is made."""

    # A server's question is passed to a caller only if it cannot be meant for another identity.
    identity: object
    share: Hashable  # Requests with the same share wait as one group for a server's connections.


ANYBODY = User(None, None)  # Used for a request in which nothing depends on the user.


class Instances(Protocol):
    """The servers that are run for one caller alone; see `_host/instances.py`."""

    @property
    def fleet(self) -> Fleet:
        """The host's servers, with this caller's instances in place of the shared ones."""

    def own(self, server: Supervisor) -> Supervisor:
        """Return the caller's instance of `server`, or `server` itself if it is shared.

        This may start the instance. Raises `CallError` if the limit on instances has been reached.
        """


# Without slots it is quicker to construct, and the gateway makes one for each request.
@attrs.frozen(kw_only=True, slots=False)
class Caller:
    """Whoever makes calls: a conversation, a client of the gateway, or the application itself."""

    hooks: Hooks
    policy: Policy = attrs.field(factory=Policy)
    user: User | None = None  # `None` if the application has not named one; see `guess_user`.
    approver: Approver | None = None
    answerers: Mapping[str, Answerer] = attrs.field(factory=dict)  # For a server's questions.
    # Awaited once a call is permitted, and before it runs. If this raises, the call does not run.
    on_start: Callable[[Call], Awaitable[None]] | None = None
    # Called with each call's result or exception, and its duration in seconds. It must not raise.
    on_end: Callable[[Call, JsonObject | BaseException, float], None] | None = None
    # Set only when a model makes the calls. An application can watch the statuses for restarts.
    restarts: Restarts | None = None
    instances: Instances | None = None
    # Whether a server that needs a login is tried again if a token has been stored since.
    retries_logins: bool = False
    on_progress: OnProgress | None = None
    meta: JsonObject | None = attrs.field(default=None, repr=False)  # Sent as `_meta`.
    extensions: Mapping[str, JsonObject | None] | None = None  # See `Origin.extensions`.
    asks_together: bool = False  # See `Origin.asks_together`.

    @property
    def has_someone_to_ask(self) -> bool:
        approver = self.approver
        return bool(approver and (approver.ask or self.hooks.matching("PermissionRequest")))


def guess_user(fleet: Fleet, answerers: Mapping[str, Answerer]) -> User:
    """Work out the user of a call from the current task, when the application has named none.

    An application tells its users apart by child hosts, by callbacks or by context variables. So
    two calls have the same user only if they are on the same host and have equal callbacks. If they
    have no callbacks, they must have equal context variables.
    """
    context = context_key(contextvars.copy_context())
    return User((fleet, answerers or context), share=fleet if fleet.parent else context)
