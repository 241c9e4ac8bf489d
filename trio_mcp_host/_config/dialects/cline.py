"""This module reads the entries of Cline, and the similar ones of Roo Code, Kiro and Windsurf.

`disabledTools` is our `excludeTools`. `autoApprove` and `alwaysAllow` grant nothing, but beside
either of them a `timeout` of up to 3,600 is read as seconds.
"""

from typing import Any

from ..._values import is_number
from ..read.fields import Fields, as_number

_MAX_SECONDS = 3600


def translate(entry: dict[str, Any], fields: Fields) -> None:
    fields.extend(entry, "disabledTools", "excludeTools")
    # Cline and Roo Code count `timeout` in seconds, up to an hour, and these keys mark their
    # entries. Kiro has `autoApprove` too, but counts in milliseconds, so its numbers are larger.
    if "autoApprove" in entry or "alwaysAllow" in entry:
        timeout = as_number(entry.get("timeout"))
        if is_number(timeout) and 1 <= timeout <= _MAX_SECONDS:
            entry["timeout"] = timeout * 1000
