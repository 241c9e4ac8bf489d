"""The bridge by which `aio` and `sync` use the package without running Trio themselves.

The package always runs on Trio. For these two modules, Trio runs in one background thread
(`thread.py`), and each call from the application is sent there as a job (`crossing.py`). The
application's own code, such as a hook or a store, must not run in that thread. So it is wrapped on
the way in (`arguments.py`), and Trio's calls of it are sent back.

The application never holds a real `Host` or `AgentClient`, which only the Trio thread may touch. It
holds a proxy (`proxies.py`), and a Trio task keeps the real `async with` block open (`blocks.py`).

A *door* is one of the three forms of the public API: `trio_mcp_host` itself, `aio` or `sync`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from .. import _api, types

_LOADED_LATE = ("SdkMcpTool", "ToolAnnotations", "create_sdk_mcp_server", "tool")
# These functions block, so only `aio` and `sync` have them. Trio has the `*_from_store` forms.
_BLOCKING = (
    "delete_session",
    "get_session_info",
    "get_session_messages",
    "get_subagent_messages",
    "list_sessions",
    "list_subagents",
)


def exports(namespace: Mapping[str, Any]) -> tuple[list[str], Callable[[str], Any]]:
    """Return the `__all__` and the `__getattr__` of `aio` or `sync`, given its globals.

    The `__getattr__` loads the names that are slow to import on their first use.
    """

    def load(name: str) -> Any:
        if name not in _LOADED_LATE:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return getattr(_api, name)

    shared = types.__all__  # type: ignore[attr-defined]  # It is computed.
    return sorted({*shared, *_LOADED_LATE, *_BLOCKING, *(namespace.keys() & _api.__all__)}), load
