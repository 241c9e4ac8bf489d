"""`trio_mcp_host.types`, under the name that `claude_agent_sdk.types` becomes."""

import typing

from ..types import *  # noqa: F403

if not typing.TYPE_CHECKING:
    from ..types import __all__ as __all__
