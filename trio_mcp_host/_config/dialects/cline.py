"""Cline, and the hosts whose entries are shaped like its own: Roo Code, Kiro and Windsurf."""

import re
from typing import Any

from ..._values import is_number
from ..read.fields import Fields

_MAX_SECONDS = 3600


def translate(entry: dict[str, Any], fields: Fields) -> None:
    fields.extend(entry, "disabledTools", "excludeTools")
    # Cline and Roo Code count `timeout` in seconds, up to an hour, and these keys mark their
    # entries. Kiro has `autoApprove` too, but counts in milliseconds, so its numbers are larger.
    if "autoApprove" in entry or "alwaysAllow" in entry:
        timeout = entry.get("timeout")
        if isinstance(timeout, str) and re.fullmatch(r"[0-9]{1,4}", timeout):
            timeout = int(timeout)
        if is_number(timeout) and timeout <= _MAX_SECONDS:
            entry["timeout"] = timeout * 1000
