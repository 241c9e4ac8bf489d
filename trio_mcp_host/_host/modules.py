"""What a transport would load on first use, loaded before any deadline starts."""

from .._concurrency import preload
from .._config.servers import ServerConfig
from .._transports.in_process import LocalServer
from .connection import choose_transport
from .shared import Shared


async def load_transport_modules(config: ServerConfig, shared: Shared) -> None:
    await choose_transport(config, shared.guard)
    if config.instance is not None:
        if not isinstance(config.instance, LocalServer):
            await preload("anyio._backends._trio")
    elif config.is_remote:
        await preload("trio_mcp_host._net.connections")
        if config.url.lower().startswith(("https:", "wss:")) and not shared.options.ssl_context:
            from .._net.pool import load_default_ssl_context

            await load_default_ssl_context(shared.settings.env)
