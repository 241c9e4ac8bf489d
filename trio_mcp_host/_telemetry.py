"""Records spans and metrics for OpenTelemetry, if the application has set up an SDK.

Such an application has already imported the OpenTelemetry API. So this module looks for the API in
`sys.modules`, and other programs never pay for the import. Callers check `is_on()` before they
build any attributes. Each span's attributes are chosen in the module that does the work:

- `invoke_agent` and `chat` have the model, the API (`anthropic`, `openai` or `custom`), the
  session's id as `gen_ai.conversation.id`, the stop reason and the token counts. Input tokens
  include cached ones. A subagent's span adds `gen_ai.agent.name` and `gen_ai.agent.id`.
- `tools/call` and `execute_tool` have the server's name for the tool, and the id of the model's
  call. An in-process tool's own spans are children of `tools/call`.
- Every request but `subscriptions/listen` has the method, the request's id, the revision, the
  transport, and the server's host and port. A server from before revision 2026-07-28 may fail
  `server/discover` on its way to connecting.
- `connect` is a child of the span of whoever caused the attempt. An attempt that follows a failure
  starts a trace of its own, and so does reading a list that has changed.
"""

import contextvars
import functools
import json
import os
import sys
import urllib.parse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import trio

from ._json import to_utf8
from ._version import VERSION

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.metrics import Counter, Histogram
    from opentelemetry.trace import Tracer

Attributes: TypeAlias = Mapping[str, Any]  # An attribute whose value is None is left out.

SCOPE = "trio_mcp_host"
CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
MAX_CONTENT = 32_768  # Characters in one attribute.

# The units and bucket boundaries that the conventions advise.
_MCP_SECONDS = "s", (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_GEN_AI_SECONDS = "s", tuple(0.01 * 2**n for n in range(14))
_TOKENS = "{token}", tuple(4**n for n in range(14))
_HISTOGRAMS = {
    "mcp.client.operation.duration": _MCP_SECONDS,
    "mcp.client.session.duration": _MCP_SECONDS,
    "gen_ai.client.inference.duration": _GEN_AI_SECONDS,
    "gen_ai.execute_tool.duration": _GEN_AI_SECONDS,
    "gen_ai.invoke_agent.duration": ("s", tuple(0.1 * 2**n for n in range(13))),
    "gen_ai.client.inference.operation.input_tokens": _TOKENS,
    "gen_ai.client.inference.operation.output_tokens": _TOKENS,
}
# The attributes that metrics keep. Each has few values, so the number of time series stays small.
_FOR_METRICS = frozenset(
    """
    error.type rpc.status_code server.address server.port trio_mcp_host.server.name
    network.transport network.protocol.name mcp.method.name mcp.protocol.version
    gen_ai.operation.name gen_ai.provider.name gen_ai.request.model gen_ai.response.model
    gen_ai.tool.name gen_ai.tool.type gen_ai.prompt.name gen_ai.token.modality
    """.split()
)

# For each signal: its package, its provider's getter, and the module and variable behind that.
_SIGNALS = {
    "trace": (
        "opentelemetry.trace",
        "get_tracer_provider",
        "opentelemetry.trace",
        "_TRACER_PROVIDER",
    ),
    "metrics": (
        "opentelemetry.metrics",
        "get_meter_provider",
        "opentelemetry.metrics._internal",
        "_METER_PROVIDER",
    ),
}

_current = contextvars.ContextVar["Operation | None"]("trio_mcp_host.operation", default=None)


def is_on() -> bool:
    """Whether the application has set a tracer provider or a meter provider."""
    return "opentelemetry" in sys.modules and bool(_provider("trace") or _provider("metrics"))


def _provider(signal: str) -> Any:
    """Return the application's provider for a signal, or None if it is the API's own no-op."""
    package, getter, home, variable = _SIGNALS[signal]
    # `mcp` imports the API even when there is no SDK, and the getter then takes 5 µs on each call.
    # So check its private variable first. If that is ever renamed, we fall through to the getter.
    if getattr(sys.modules.get(home), variable, True) is None:
        return None
    # Another thread may be half way through importing it.
    get = getattr(sys.modules.get(package), getter, None)
    provider = get() if get else None
    return None if type(provider).__module__.startswith(package) else provider


def wants_content() -> bool:
    """Whether the process has opted in to recording the arguments and results of calls."""
    return os.environ.get(CAPTURE_CONTENT, "").lower() in ("true", "span_only", "span_and_event")


def as_content(value: object) -> str:
    """Return `value` as JSON that fits in an attribute."""
    text = json.dumps(value, ensure_ascii=False, default=str)[:MAX_CONTENT]
    return to_utf8(text).decode()


def address_of(url: str) -> Attributes:
    """Return the attributes for a URL's host and port. The rest of a URL may hold a secret."""
    try:
        parts = urllib.parse.urlsplit(url)
        port = parts.port or (443 if parts.scheme in ("https", "wss") else 80)
    except ValueError:
        return {}
    return {"server.address": parts.hostname, "server.port": port} if parts.hostname else {}


def current_context() -> "Context | None":
    """The caller's span and baggage, for work that another task will do on its behalf."""
    if not is_on():
        return None
    from opentelemetry import context

    return context.get_current()


def remote_context(meta: Mapping[str, Any] | None) -> "Context | None":
    """Return the trace context that a caller put in `_meta`, or None if a span is current."""
    from opentelemetry import propagate, trace

    if not meta or trace.get_current_span().get_span_context().is_valid:
        return None
    carrier = {key: value for key, value in meta.items() if isinstance(value, str)}
    return propagate.extract(carrier, current_context())


def leave_trace() -> None:
    """Detach the current task from its trace.

    This is for a task that outlives the call that started it, and goes on to serve other callers.
    """
    _current.set(None)
    if is_on():
        from opentelemetry import context

        context.attach(context.Context())


def trace_fields() -> dict[str, str]:
    """Return `traceparent` and the other propagated fields, for a request's `_meta`.

    Baggage is left out, because it may identify users to the server.
    """
    from opentelemetry import baggage, propagate

    fields: dict[str, str] = {}
    propagate.inject(fields, baggage.clear())
    return fields


def current_operation() -> "Operation | None":
    """Return the innermost `Operation` that has a span."""
    return _current.get()


def record(metric: str, value: float, attributes: Attributes) -> None:
    """Add a value to one of the `_HISTOGRAMS`."""
    if provider := _provider("metrics"):
        _histogram(provider, metric).record(value, _for_metrics(attributes))


def count_tokens(metric: str, count: int, attributes: Attributes) -> None:
    if provider := _provider("metrics"):
        _token_counter(provider, metric).add(count, _for_metrics(attributes))


def _for_metrics(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in _without_none(attributes).items() if key in _FOR_METRICS}


class Operation:
    """A `with` block that is recorded as a span called `name`, and as a duration in `metric`.

    Either may be None. An exception that leaves the block sets `error.type`. The exception's text
    is never recorded, because it may quote an argument or a result.
    """

    def __init__(
        self,
        name: str | None,
        attributes: Attributes,
        *,
        metric: str | None = None,
        is_client: bool = False,
        parent: "Context | None" = None,
    ) -> None:
        self.attributes = dict(attributes)
        self._name = name
        self._metric = metric
        self._is_client = is_client
        self._parent = parent
        self._span: Any = None
        self._has_ended = False

    def __enter__(self) -> Self:
        from opentelemetry import context, trace

        self._began = trio.current_time()
        if self._name is not None:
            # A connection's tasks inherit the span of the attempt to connect, and outlive it. What
            # they do afterwards starts a new trace.
            outer = _current.get()
            if outer and outer._has_ended and trace.get_current_span() is outer._span:
                self._parent = context.Context()
            kind = trace.SpanKind.CLIENT if self._is_client else trace.SpanKind.INTERNAL
            tracer = _tracer(trace.get_tracer_provider())
            self._span = tracer.start_span(
                self._name, self._parent, kind, _without_none(self.attributes)
            )
            self._otel_token = context.attach(trace.set_span_in_context(self._span, self._parent))
            self._token = _current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        from opentelemetry import context, trace

        if error is not None and not self.attributes.get("error.type"):
            self.attributes |= _error_attributes(error)
        if self._metric:
            record(self._metric, trio.current_time() - self._began, self.attributes)
        if self._name is not None:
            self._span.set_attributes(_without_none(self.attributes))
            if self.attributes.get("error.type"):
                self._span.set_status(trace.StatusCode.ERROR)
            _current.reset(self._token)
            context.detach(self._otel_token)
            self._span.end()
            self._has_ended = True


def _error_attributes(error: BaseException) -> Attributes:
    """Return the `error.type` attribute, and any status code, for an exception."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, trio.Cancelled):
        return {"error.type": "timeout" if error.source == "deadline" else "cancelled"}
    # A `CallError` keeps its code and kind in `failure`. Our other errors have them directly.
    failure = getattr(error, "failure", error)
    if type(failure).__module__.partition(".")[0] == SCOPE:
        if (code := getattr(failure, "code", None)) is not None:
            return {"error.type": str(code), "rpc.status_code": str(code)}
        if kind := getattr(failure, "kind", None):
            return {"error.type": kind}
    return {"error.type": type(error).__qualname__}


def _without_none(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


@functools.lru_cache(maxsize=1)
def _tracer(provider: Any) -> "Tracer":
    tracer: Tracer = provider.get_tracer(SCOPE, VERSION)
    return tracer


@functools.lru_cache(maxsize=len(_HISTOGRAMS))
def _histogram(provider: Any, name: str) -> "Histogram":
    unit, boundaries = _HISTOGRAMS[name]
    histogram: Histogram = provider.get_meter(SCOPE, VERSION).create_histogram(
        name, unit, explicit_bucket_boundaries_advisory=boundaries
    )
    return histogram


@functools.lru_cache(maxsize=4)  # Input, output, and the cache's reads and writes.
def _token_counter(provider: Any, name: str) -> "Counter":
    counter: Counter = provider.get_meter(SCOPE, VERSION).create_counter(name, "{token}")
    return counter
