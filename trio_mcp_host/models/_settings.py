"""This module translates `thinking`, `effort` and `max_tokens` into values that a model accepts.

One set of options may be sent to several models, such as a fallback or a subagent's. So each model
gets the nearest setting that `_abilities.py` lists for it. A model that is not listed there gets
the settings as they are, and plainer ones if it refuses those.
"""

from collections.abc import Sequence

from ._abilities import EFFORTS, Abilities
from ._features import Features
from ._json import Json
from ._protocol import ModelRequest
from ._tokens import estimate

DEFAULT_MAX_TOKENS = 32_000
HIGH_EFFORT_MAX_TOKENS = 64_000  # Anthropic's advice for `xhigh` and `max`.
# The smallest `budget_tokens` that the Messages API accepts.
MIN_BUDGET = 1024
_SMALLER_MAX_TOKENS = (8192, 4096)  # Tried in turn on a model whose limit is not known.

# The wording with which servers refuse each of these settings. See `Refusals`.
_UNKNOWN = r"(not |un)(support|permit|recogni[sz]|known|expected)|does not match|invalid value"
EFFORT_REFUSAL = rf"(?s)^(?=.*effort)(?=.*({_UNKNOWN}|must be|should be))"
MESSAGES_REFUSALS = {
    "thinking": rf"(?s)^(?!.*block_binding)(?=.*thinking)(?=.*({_UNKNOWN}))",
    "effort": rf"{EFFORT_REFUSAL}|\boutput_config:",
    "max_tokens": r"(?s)^(?!.*budget_tokens).*\bmax_(completion_)?tokens\b",
}


def messages_settings(
    request: ModelRequest,
    abilities: Abilities,
    features: Features,
    *,
    max_tokens: int | None,
    window: int | None,
) -> Json:
    """Return `max_tokens`, `thinking` and `output_config`. `None` leaves a field out."""
    thinking, wanted = _thinking(request, abilities), request.effort
    if _is_disabled(request):
        if thinking is None:
            wanted = wanted or "low"  # Anthropic's advice where thinking cannot be turned off.
        elif wanted in EFFORTS:
            wanted = min(wanted, abilities.top_effort_without_thinking, key=EFFORTS.index)
    effort = _effort(wanted, abilities.efforts, features)

    size = max_tokens or _default_max_tokens(effort, abilities, features)
    # Thinking counts towards `max_tokens`, and the API refuses a budget that leaves nothing.
    if (budget := (thinking or {}).get("budget_tokens", 0)) >= size:
        size += budget
    size = fit_to_window(min(size, abilities.max_output or size), request, window)
    if thinking and thinking["type"] == "enabled":
        budget = max(budget if 0 < budget < size else size // 2, MIN_BUDGET)
        thinking = {**thinking, "budget_tokens": budget} if budget < size else None
    if thinking and not features.use(f"thinking={thinking['type']}"):
        thinking = None
    output_config = {"effort": effort} if effort else None
    return {"max_tokens": size, "thinking": thinking, "output_config": output_config}


def openai_effort(request: ModelRequest, abilities: Abilities, features: Features) -> str | None:
    """Return the reasoning effort to send to either of OpenAI's APIs, if any."""
    # A gateway in front of Claude makes its own translation, so Claude's levels do not apply.
    levels = abilities.efforts if abilities.thinking is None else None
    return _effort("none" if _is_disabled(request) else request.effort, levels, features)


def fit_to_window(max_tokens: int, request: ModelRequest, window: int | None) -> int:
    """Lower `max_tokens` to the room left in the window, since many servers refuse more."""
    if window is None:
        return max_tokens
    # Add a third, since the estimate may be low. Always allow an eighth of the window: if less is
    # really left, the server's refusal leads to a compaction, which is better than a short reply.
    prompt = estimate([request.system, request.tools, request.messages]) * 4 // 3
    return min(max_tokens, max(window - prompt - window // 32, window // 8, 1))


def _is_disabled(request: ModelRequest) -> bool:
    return (request.thinking or {}).get("type") == "disabled"


def _thinking(request: ModelRequest, abilities: Abilities) -> Json | None:
    """Return the `thinking` nearest to the request's that the model accepts, if any."""
    if not (asked := request.thinking):
        return None
    types = abilities.thinking
    if _is_disabled(request):  # These types take no other field.
        off = (kind for kind in ("disabled", "between_tools") if types is None or kind in types)
        return next(({"type": kind} for kind in off), None)
    if types is None or asked["type"] in types:
        return dict(asked)
    display = {"display": asked["display"]} if "display" in asked else {}
    return {"type": "adaptive" if "adaptive" in types else "enabled", **display}


def _effort(wanted: str | None, levels: Sequence[str] | None, features: Features) -> str | None:
    """Return the highest of `levels` that is not above `wanted`, or else the lowest."""
    if not wanted or levels == ():
        return None
    if levels and wanted in EFFORTS:
        lower = [level for level in levels if EFFORTS.index(level) <= EFFORTS.index(wanted)]
        wanted = lower[-1] if lower else levels[0]
    # If that level has been refused, try `low` or `high`, which every model with levels accepts.
    common = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}.get(wanted, wanted)
    return next((level for level in (wanted, common) if features.use(f"effort={level}")), None)


def _default_max_tokens(effort: str | None, abilities: Abilities, features: Features) -> int:
    size = HIGH_EFFORT_MAX_TOKENS if effort in ("xhigh", "max") else DEFAULT_MAX_TOKENS
    if abilities.max_output:
        return size
    *sizes, smallest = size, *_SMALLER_MAX_TOKENS
    return next((size for size in sizes if features.use(f"max_tokens={size}")), smallest)
