"""Connect an agent to MCP servers on Trio, with exact deadlines and clean cancellation."""

import gc
import importlib
from typing import TYPE_CHECKING

from ._version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # Importing `mcp` takes most of a second, which `trio-mcp-host --help` should not pay. So all
    # the public names are loaded together, when the first is asked for.
    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            api = _import_api()
            globals().update({key: getattr(api, key) for key in [*api.__all__, "__all__"]})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def _import_api():
        # The import builds thousands of classes and no garbage. Going through them once, and not
        # again and again as they pile up, saves a tenth of its time.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return importlib.import_module("._api", __name__)
        finally:
            if was_enabled:
                gc.enable()
                gc.collect()  # Or it would fall due on the event loop.

    def __dir__():
        return [*__getattr__("__all__"), "__version__"]
