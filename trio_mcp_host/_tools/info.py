"""Defines `ToolInfo`, the description of a tool that applications, rules and search all use."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

NEEDS_A_PERSON = "anthropic/requiresUserInteraction"  # A key in a tool's `_meta`.


@attrs.frozen(kw_only=True)
class ToolInfo:
    """One tool of one server.

    Apart from `name`, `server` and `always_load`, the values come from the server, and the host
    cannot check that they are true.

    Attributes:
        name: The issued name, `mcp__<server>__<tool>`, by which the tool is called. A character
            that a model API refuses becomes `_`. A name that would be over 64 characters, or the
            same as another, ends in a hash.
        server: The server's name in this host.
        tool: The server's own name for the tool.
        title: A name for people to read, or "".
        description: What the tool does, or "".
        input_schema: The JSON Schema of the arguments.
        output_schema: The JSON Schema of the result's `structuredContent`, if there is a schema.
        annotations: The tool's hints, such as `readOnlyHint`.
        meta: The tool's `_meta`.
        icons: The tool's `icons`.
        execution: The tool's `execution`, which says whether a call can run as an MCP task.
        extra: The fields of the server's entry that this release does not know.
        always_load: Whether a model gets the definition from the start, without a search. That is
            set by `alwaysLoad` in the server's config, or by the tool's
            `_meta["anthropic/alwaysLoad"]`.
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
    icons: Sequence[Mapping[str, Any]] = attrs.field(factory=list, repr=False, hash=False)
    execution: Mapping[str, Any] = attrs.field(factory=dict, repr=False, hash=False)
    extra: Mapping[str, Any] = attrs.field(factory=dict, repr=False, hash=False)
    always_load: bool = attrs.field(default=False, repr=False)

    @property
    def read_only(self) -> bool:
        """Whether the server says that the tool changes nothing."""
        return self.annotations.get("readOnlyHint") is True

    @property
    def needs_a_person(self) -> bool:
        """Whether the server wants each call confirmed, whatever the rules allow."""
        return bool(self.meta.get(NEEDS_A_PERSON))

    @property
    def app_only(self) -> bool:
        """Whether the tool is for an MCP App and not for models, by its `_meta.ui.visibility`."""
        if (ui := self.meta.get("ui")) is None:
            return False
        visibility = ui.get("visibility") if isinstance(ui, Mapping) else None
        if isinstance(visibility, str):
            return visibility != "model"
        return isinstance(visibility, list) and "model" not in visibility
