"""This module decides which hosts a sandboxed server may reach, without doing any I/O.

The rules are an entry's `allowedDomains` and `deniedDomains`. Every host, whether it comes from a
config file or from a server, is first parsed into one canonical form. That same value is then
matched, resolved and shown, so the rules and the resolver cannot read a name differently.
"""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import NamedTuple, TypeAlias

Address: TypeAlias = IPv4Address | IPv6Address

LOCALHOST: tuple[Address, ...] = (IPv4Address("127.0.0.1"), IPv6Address("::1"))
MAX_NAME = 253
_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([^:]*))?")

# From IANA's special-purpose registries. `ipaddress.is_global` is no substitute: it differs between
# patch releases of Python, and is true of multicast.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        *("0.0.0.0/8", "127.0.0.0/8"),  # This machine.
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),  # Private and CGNAT.
        *("169.254.0.0/16", "168.63.129.16/32"),  # Link-local, and Azure's platform address.
        *("192.0.0.0/24", "192.88.99.0/24", "198.18.0.0/15", "2001::/23"),  # Protocols and tests.
        *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"),  # Documentation.
        *("2001:db8::/32", "3fff::/20"),  # Documentation.
        "224.0.0.0/3",  # Multicast, reserved and broadcast.
    )
]
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


def is_public(address: Address) -> bool:
    """Whether `address` is on the public internet. Any other address needs a rule of its own."""
    address = _delivered_to(address)
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return not any(address in network for network in _NOT_PUBLIC)


def _delivered_to(address: Address) -> Address:
    """Return the IPv4 address inside a mapped, NAT64 or 6to4 address, or else `address` itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


class Destination(NamedTuple):
    """Where a server asks to connect. A name is in lower-case ASCII, with no final dot."""

    host: str | Address
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int | None = None) -> "Destination":
        """Read `host:port`, or raise `ValueError`."""
        host, port = _split(authority)
        if not (port := port or default_port):
            raise ValueError("it has no port")
        return cls(_parse_host(host), port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if isinstance(self.host, IPv6Address) else self.host
        return f"{host}:{self.port}"

    @property
    def known_addresses(self) -> tuple[Address, ...]:
        """The addresses that need no lookup: a literal one, or those of `localhost` (RFC 6761)."""
        if not isinstance(self.host, str):
            return (self.host,)
        return LOCALHOST if f".{self.host}".endswith(".localhost") else ()


class DomainRule(NamedTuple):
    """One item of `allowedDomains` or `deniedDomains`.

    Its host may be `*` or begin with `*.`. If it has no port, it matches every port.
    """

    host: str | Address
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "DomainRule":
        """Read an item, or raise a `ValueError` that says what is wrong and does not quote it."""
        if "/" in text or "@" in text:
            raise ValueError("give a host alone, with no scheme, user, path or address range")
        host, port = _split(text.strip())
        if host == "*":
            return cls(host, port)
        parsed = _parse_host(host.removeprefix("*."))
        if not host.startswith("*."):
            return cls(parsed, port)
        if not isinstance(parsed, str):
            raise ValueError("an address cannot have a wildcard")
        return cls(f"*.{parsed}", port)

    def matches(self, destination: Destination) -> bool:
        host = destination.host
        if self.port not in (None, destination.port):
            return False
        if self.host in ("*", host):
            return True
        if "localhost" in (self.host, host):
            return self.host in LOCALHOST or host in LOCALHOST
        if isinstance(self.host, str) and isinstance(host, str):
            return self.host.startswith("*.") and host.endswith(self.host[1:])
        return False


class Refusal(NamedTuple):
    """Why a destination was refused, with the change that would allow it."""

    reason: str

    @classmethod
    def unlisted(cls, destination: Destination, cause: str = "it is not allowed") -> "Refusal":
        return cls(f'{cause}; add "{destination}" to sandbox.network.allowedDomains')

    @classmethod
    def denied(cls, rule: DomainRule) -> "Refusal":
        host = f"[{rule.host}]" if isinstance(rule.host, IPv6Address) else rule.host
        item = f"{host}:{rule.port}" if rule.port else host
        return cls(f'it is denied; take "{item}" out of sandbox.network.deniedDomains')


class DomainRules(NamedTuple):
    """An entry's two lists. A connection must pass `check_host`, and then `check_address`."""

    allowed: tuple[DomainRule, ...] = ()
    denied: tuple[DomainRule, ...] = ()

    @classmethod
    def parse(cls, allowed: Iterable[str], denied: Iterable[str] = ()) -> "DomainRules":
        return cls(tuple(map(DomainRule.parse, allowed)), tuple(map(DomainRule.parse, denied)))

    def check_host(self, destination: Destination) -> Refusal | None:
        """Check the host before it is looked up, since a DNS query can itself carry data out."""
        if refusal := self._check_denied(destination):
            return refusal
        if any(rule.matches(destination) for rule in self.allowed):
            return None
        return Refusal.unlisted(destination)

    def check_address(self, address: Address, port: int, *, is_own: bool = False) -> Refusal | None:
        """Check an address that an allowed host has resolved to.

        `is_own` says that the address is one of this machine's. Such an address needs a rule of its
        own even if it is public, because it reaches the same services as loopback.
        """
        destination = Destination(address, port)
        for spelling in (destination, Destination(_delivered_to(address), port)):
            if refusal := self._check_denied(spelling):
                return refusal
        if (is_public(address) and not is_own) or self.names(destination):
            return None
        return Refusal.unlisted(destination, f"its address {address} is local or private")

    def names(self, destination: Destination) -> bool:
        """Whether a rule narrower than `*` allows `destination`."""
        return any(rule.host != "*" and rule.matches(destination) for rule in self.allowed)

    def _check_denied(self, destination: Destination) -> Refusal | None:
        return next((Refusal.denied(r) for r in self.denied if r.matches(destination)), None)


def _split(text: str) -> tuple[str, int | None]:
    """Split `host` or `host:port`, or raise `ValueError`."""
    if len(text) > MAX_NAME + len("*..:65535"):
        raise ValueError("it is too long")
    if not (match := _HOST_AND_PORT.fullmatch(text)):
        raise ValueError("write host or host:port, with an IPv6 address in brackets, as [::1]:80")
    host, port = match.groups()
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError("its port must be a number from 1 to 65535")
    return host, int(port) if port else None


def _parse_host(text: str) -> str | Address:
    """Return the canonical form of a name or an address, or raise `ValueError`."""
    if text.startswith("["):
        try:
            address = IPv6Address(text[1:-1])
        except ValueError:
            raise ValueError("what is in its brackets is not an IPv6 address") from None
        if address.scope_id:
            raise ValueError("an IPv6 address cannot have a zone")
        return address.ipv4_mapped or address
    if "*" in text:
        raise ValueError("a wildcard must stand alone or come first, as in *.example.com")
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    labels = name.split(".")
    if len(name) > MAX_NAME or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("it is not a host name such as example.com or *.example.com")
    if not _NUMBER.fullmatch(labels[-1]):
        return name
    # Only the usual form is accepted. A resolver would also read 127.1, 0x7f000001 and 0177.0.0.1
    # as addresses, which would get round a rule.
    try:
        return IPv4Address(name)
    except ValueError:
        raise ValueError("write an IPv4 address as four decimal numbers, as 192.0.2.1") from None


def _to_ascii(name: str) -> str:
    """Encode an international name. Python's own codec would turn "ß" into "ss"."""
    import idna  # Imported late: its tables are large.

    try:
        return idna.encode(name, uts46=True).decode()
    except UnicodeError:
        raise ValueError("it is not a valid international domain name") from None
