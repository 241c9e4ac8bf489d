"""The same names as `trio_mcp_host.types`, for programs that import `claude_agent_sdk.types`."""

import typing

from ..types import *  # noqa: F403

if not typing.TYPE_CHECKING:
    from ..types import __all__ as __all__
