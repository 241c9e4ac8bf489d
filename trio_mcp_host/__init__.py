"""Connect an agent to MCP servers on Trio, with exact deadlines and clean cancellation.

Start with `query` to run an agent on one prompt, `AgentClient` for a conversation, or `open_host`
to call tools yourself. `trio_mcp_host.aio` has the same names for asyncio, and `trio_mcp_host.sync`
has them as blocking calls. docs/api.md is a map of all the names.
"""

import importlib
from typing import TYPE_CHECKING

from ._version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # Nothing loads until a name is asked for, so that `trio-mcp-host --help` is quick.
    def __getattr__(name):
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "models":
            return importlib.import_module(".models", __name__)
        value = globals()[name] = getattr(importlib.import_module("._api", __name__), name)
        return value

    def __dir__():
        return [*__getattr__("__all__"), "__version__"]
