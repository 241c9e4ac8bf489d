"""GitHub Copilot, whose `tools` in an entry lists the tools to offer."""

from collections.abc import Mapping
from typing import Any

from ..._values import is_list
from ..read.fields import Fields, put


def translate(entry: dict[str, Any], fields: Fields) -> None:
    if isinstance(entry.get("tools"), str) or is_list(entry.get("tools")):
        tools = entry.pop("tools")
        # An entry from a registry has a list here too, of objects that describe the tools and may
        # mark some as off. That becomes a table as in Codex.
        if described := [tool for tool in tools if isinstance(tool, Mapping)]:
            entry["tools"] = {
                str(tool.get("name")): {key: tool.get(key) for key in ("enabled", "disabled")}
                for tool in described
            }
        else:
            put(entry, "includeTools", [tools] if isinstance(tools, str) else tools, "tools")
