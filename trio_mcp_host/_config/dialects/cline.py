"""Cline, and the hosts whose entries are shaped like its own: Roo Code, Kiro and Windsurf."""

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
