"""This module reads GitHub Copilot's `tools` key, which lists the tools that an entry offers."""

from collections.abc import Mapping
from typing import Any

from ..._values import is_list
from ..read.fields import Fields, put


def translate(entry: dict[str, Any], fields: Fields) -> None:
    if isinstance(entry.get("tools"), str) or is_list(entry.get("tools")):
        tools = entry.pop("tools")
        # An entry copied from a registry also has a `tools` list, but its items are objects that
        # describe tools and may mark some as off. Such a list is rewritten as Codex's table of
        # tools, which `codex.entry_rules` reads.
        if described := [tool for tool in tools if isinstance(tool, Mapping)]:
            entry["tools"] = {
                str(tool.get("name")): {key: tool.get(key) for key in ("enabled", "disabled")}
                for tool in described
            }
        else:
            put(entry, "includeTools", [tools] if isinstance(tools, str) else tools, "tools")
