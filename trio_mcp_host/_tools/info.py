"""A tool, as applications see it."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class ToolInfo:
    """One tool of one server.

    `name` is the issued `mcp__<server>__<tool>` name, and `tool` is what the server calls it.
    The schemas, `annotations` and `meta` are as the server sent them.
    """

    name: str
    server: str
    tool: str
    title: str = attrs.field(default="", repr=False)
    description: str = attrs.field(default="", repr=False)
    input_schema: Mapping[str, Any] = attrs.field(factory=dict, repr=False, hash=False)
    output_schema: Mapping[str, Any] | None = attrs.field(default=None, repr=False, hash=False)
    annotations: Mapping[str, Any] = attrs.field(factory=dict, repr=False, hash=False)
    meta: Mapping[str, Any] = attrs.field(factory=dict, repr=False, hash=False)
    always_load: bool = attrs.field(default=False, repr=False)

    @property
    def read_only(self) -> bool:
        """Whether the server says that the tool changes nothing."""
        return self.annotations.get("readOnlyHint") is True

    @property
    def needs_a_person(self) -> bool:
        """Whether the server wants each call confirmed, whatever the rules allow."""
        return bool(self.meta.get("anthropic/requiresUserInteraction"))
