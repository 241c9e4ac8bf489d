"""This module makes a sandboxed server's outgoing connections, if the rules allow them.

The name is checked before it is looked up. It is then resolved once, each address is checked, and
only those same addresses are dialled. A second lookup could give a different answer, such as a
private address.

If the host has an `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY` of its own, allowed HTTP traffic goes
on through that proxy, following `NO_PROXY`. It must be an `http` or `https` URL. The server never
sees it, or its password.
"""

import base64
import contextlib
import ipaddress
import itertools
import os
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
import trio

from ..._concurrency import off_loop, preload
from ..._config.domains import Address, Destination, DomainRules, Refusal, is_public

if TYPE_CHECKING:
    import httpx2

NEXT_ADDRESS_AFTER = 0.25  # RFC 8305, 5.
MAX_ADDRESSES = 8
# Each sandbox has its own limit, so that its slow lookups cannot use up the host's threads.
MAX_LOOKUPS = 4


class Refused(Exception):
    """The rules forbid the connection."""


class ConnectFailed(Exception):
    """The rules allow the connection, but it could not be made. The text holds no secret."""


@attrs.frozen(repr=False)
class Upstream:
    """An open stream to the destination or, if `via_proxy`, to the user's own HTTP proxy."""

    stream: trio.abc.Stream
    via_proxy: bool = False
    proxy_headers: Sequence[tuple[bytes, bytes]] = ()


class Outbound:
    """Opens the connections of one sandbox, and reports each refusal to `on_refusal`.

    The proxy settings are read from `env`. It must be the host's environment and not the entry's,
    because a config file must not be able to choose where the host connects.
    """

    def __init__(
        self,
        rules: DomainRules,
        env: Mapping[str, str],
        on_refusal: Callable[[Destination, Refusal], object],
    ) -> None:
        self._rules = rules
        self._env = env
        self._on_refusal = on_refusal
        self._lookups = trio.CapacityLimiter(MAX_LOOKUPS)

    async def open(self, destination: Destination, scheme: str | None) -> Upstream:
        """Check `destination` against the rules, and connect to it.

        `scheme` is "http" or "https", and selects among the user's proxies. It is None for plain
        TCP, which never goes through a proxy. The caller sets the deadline, and closes the stream.

        Raises `Refused` or `ConnectFailed`.
        """
        if refusal := self._rules.check_host(destination):
            raise self._refuse(destination, refusal)
        proxy = await self._users_proxy(destination, scheme) if scheme else None
        try:
            found = await self._resolve(destination)
        except socket.gaierror as error:
            if not proxy:
                raise ConnectFailed(f"its name was not found ({error.strerror})") from None
            # On many networks only the proxy can resolve outside names, so go on without an address
            # check. But the proxy may resolve internal names too, so a rule narrower than `*` must
            # allow this name.
            if not self._rules.names(destination):
                refusal = Refusal.unlisted(destination, "its address could not be checked")
                raise self._refuse(destination, refusal) from None
            found = ()
        refusals = {address: self._check(address, destination.port) for address in found}
        permitted = [address for address, refusal in refusals.items() if not refusal]
        # The user's proxy is given the name, and may choose any of its addresses. So with a proxy
        # every address must pass, and without one a single address is enough.
        if (proxy or not permitted) and (refusal := next(filter(None, refusals.values()), None)):
            raise self._refuse(destination, refusal)
        if proxy:
            return await self._open_proxy(proxy)
        return Upstream(await _connect_to_any(permitted, destination.port))

    def _refuse(self, destination: Destination, refusal: Refusal) -> Refused:
        self._on_refusal(destination, refusal)
        return Refused(f"the sandbox refused {destination}: {refusal.reason}")

    async def _resolve(self, destination: Destination) -> Sequence[Address]:
        def look_up() -> list[Address]:
            name = str(destination.host).encode()  # Python would apply IDNA to a str again.
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            return _alternate_families(ipaddress.ip_address(each[4][0]) for each in found)

        return destination.known_addresses or await off_loop(
            look_up, abandon_on_cancel=True, limiter=self._lookups
        )

    def _check(self, address: Address, port: int) -> Refusal | None:
        is_own = is_public(address) and _is_own(address)
        return self._rules.check_address(address, port, is_own=is_own)

    async def _users_proxy(self, destination: Destination, scheme: str) -> "httpx2.Proxy | None":
        names = (f"{scheme}_proxy", "all_proxy")
        if not any(self._env.get(name) or self._env.get(name.upper()) for name in names):
            return None
        await preload("trio_mcp_host._net.pool")
        import httpx2

        from ..._net.pool import proxy_for

        setting = proxy_for(httpx2.URL(f"{scheme}://{destination}"), self._env)
        if not setting:
            return None
        with contextlib.suppress(ValueError, httpx2.InvalidURL):  # Their text may quote a password.
            if (proxy := httpx2.Proxy(setting)).url.scheme in ("http", "https"):
                return proxy
        raise ConnectFailed("the host's proxy setting is not an http or https URL")

    async def _open_proxy(self, proxy: "httpx2.Proxy") -> Upstream:
        """Connect to the user's own HTTP proxy. Raises `ConnectFailed`."""
        import httpx2

        from ..._net.pool import default_ssl_context

        host, is_secure = proxy.url.raw_host.decode(), proxy.url.scheme == "https"
        stream: trio.abc.Stream
        try:
            context = await default_ssl_context(self._env) if is_secure else None
            stream = await trio.open_tcp_stream(host, proxy.url.port or (443 if is_secure else 80))
        except (OSError, OverflowError, httpx2.ConnectError):
            raise ConnectFailed("the host's own proxy could not be reached") from None
        _keep_alive(stream)
        if context:
            stream = trio.SSLStream(stream, context, server_hostname=host, https_compatible=True)
        headers = []
        if proxy.raw_auth:
            credentials = base64.b64encode(b":".join(proxy.raw_auth))
            headers.append((b"Proxy-Authorization", b"Basic " + credentials))
        return Upstream(stream, via_proxy=True, proxy_headers=headers)


def _alternate_families(addresses: Iterable[Address]) -> list[Address]:
    """Return the first few addresses, alternating IPv4 and IPv6, as either may be broken.

    See RFC 8305, section 4.
    """
    families: dict[int, list[Address]] = {}
    for address in dict.fromkeys(addresses):
        families.setdefault(address.version, []).append(address)
    rounds = itertools.zip_longest(*families.values())
    return [address for each in rounds for address in each if address is not None][:MAX_ADDRESSES]


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def _is_own(address: Address) -> bool:
    """Whether this machine has `address`. Connecting a UDP socket only picks a route."""
    with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return ipaddress.ip_address(probe.getsockname()[0]) == address
    return False


def _keep_alive(stream: trio.SocketStream) -> None:
    """Detect a dead peer by probes and not by a timeout, as a database can be silent for days."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)


async def _connect_to_any(addresses: Sequence[Address], port: int) -> trio.SocketStream:
    """Race the addresses, and return the first connection that succeeds.

    This is the algorithm of `trio.open_tcp_stream`, which takes only a name and would resolve it
    again, to addresses that have not been checked.
    """
    connected: list[trio.SocketStream] = []
    errors: list[OSError] = []

    async def attempt(address: Address, failed: trio.Event) -> None:
        try:
            with contextlib.ExitStack() as unless_connected:
                sock = unless_connected.enter_context(trio.socket.socket(_family(address)))
                await sock.connect((str(address), port))
                connected.append(trio.SocketStream(sock))
                unless_connected.pop_all()
            nursery.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(attempt, address, failed := trio.Event())
                with trio.move_on_after(NEXT_ADDRESS_AFTER):
                    await failed.wait()
        if not connected:
            raise ConnectFailed(os.strerror(errors[0].errno or 0).lower())
        _keep_alive(connected[0])
        return connected.pop(0)
    finally:
        for spare in connected:
            spare.socket.close()
