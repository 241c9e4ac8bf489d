"""This module lists the settings and inputs that each known model accepts.

The table comes from the makers' documentation. A model that is not in it is sent what the
application asked for and nothing more. If it refuses that, the client tries a plainer request (see
`_features.py`).
"""

import re
from typing import NamedTuple

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Abilities(NamedTuple):
    """What a model accepts. `None` means that it is not known.

    Attributes:
        thinking: The values of the Messages API's `thinking.type` that it accepts.
        efforts: The effort levels that it accepts, lowest first. It is empty if there are none.
        top_effort_without_thinking: The highest effort that it accepts with thinking turned off.
        max_output: The highest `max_tokens` that it accepts.
        has_small_window: Whether its window is under a million tokens, so that `[1m]` is an error.
        images, pdfs: Whether it can read these.
        needs_signed_calls: Whether it refuses an earlier call that has no `thought_signature`.
    """

    thinking: tuple[str, ...] | None = None
    efforts: tuple[str, ...] | None = None
    top_effort_without_thinking: str = "max"
    max_output: int | None = None
    has_small_window: bool = False
    images: bool | None = None
    pdfs: bool | None = None
    needs_signed_calls: bool = False


def _efforts(least: str, most: str) -> tuple[str, ...]:
    """Return the levels from `least` to `most`. Only a range that starts at `minimal` has it."""
    levels = EFFORTS[EFFORTS.index(least) : EFFORTS.index(most) + 1]
    return tuple(level for level in levels if level != "minimal" or least == "minimal")


def _claude(*thinking: str, efforts: tuple[str, ...] = _efforts("low", "max")) -> Abilities:
    return Abilities(thinking=thinking, efforts=efforts, max_output=128_000, images=True, pdfs=True)


def _early_claude(max_output: int, efforts: tuple[str, ...] = ()) -> Abilities:
    abilities = _claude("enabled", "disabled", efforts=efforts)
    return abilities._replace(max_output=max_output, has_small_window=True)


def _gpt(efforts: tuple[str, ...]) -> Abilities:
    return Abilities(efforts=efforts, images=True, pdfs=True)


_TABLE = {
    r"claude-((opus-5-[56]|sonnet-5-6)|(fable|mythos)-5(-[12])?)": _claude("adaptive"),
    r"claude-sonnet-5-5": _claude("adaptive", "between_tools")._replace(
        top_effort_without_thinking="high"
    ),
    r"claude-(opus-5|haiku-5-5)": _claude("adaptive", "disabled")._replace(
        top_effort_without_thinking="high"
    ),
    r"claude-(sonnet-5|opus-4-[78])": _claude("adaptive", "disabled"),
    r"claude-(opus|sonnet)-4-6": _claude(
        "adaptive", "enabled", "disabled", efforts=("low", "medium", "high", "max")
    ),
    r"claude-opus-4-5": _early_claude(64_000, _efforts("low", "high")),
    r"claude-(haiku-4-5|sonnet-4(-[05])?)": _early_claude(64_000),
    r"claude-opus-4(-[01])?": _early_claude(32_000),
    r"gpt-(6(-2)?-astra|6-[12]-sol)": _gpt(_efforts("low", "max")),
    r"gpt-(6-(sol|luna|1-terra)|5-6(-sol|-terra|-luna)?)": _gpt(_efforts("none", "max")),
    r"gpt-5-[245](-mini|-nano)?": _gpt(_efforts("none", "xhigh")),
    r"gpt-5-1": _gpt(_efforts("none", "high")),
    r"gpt-5(-mini|-nano)?": _gpt(_efforts("minimal", "high")),
    r"gpt-(4o|4-1)(-mini|-nano)?": _gpt(()),
    r"o1|o3|o4-mini": _gpt(_efforts("low", "high")),
    r"o3-mini|gpt-oss-\d+b": Abilities(efforts=_efforts("low", "high"), images=False, pdfs=False),
    r"gemini-[3-9].*": Abilities(images=True, needs_signed_calls=True),
}
# A cloud or a gateway puts its region and the maker before a name, and a date or a version after.
_PLATFORM_NAME = r"(.*[-/:])?({})([-@]\d{{8}}|-\d{{4}}-\d\d-\d\d)?(-v\d+)?([:@].*)?"


def abilities_of(name: str) -> Abilities:
    """Look up a model by its name on any platform."""
    name = name.lower().replace(".", "-")
    rows = _TABLE.items()
    found = (row for names, row in rows if re.fullmatch(_PLATFORM_NAME.format(names), name))
    return next(found, Abilities())
