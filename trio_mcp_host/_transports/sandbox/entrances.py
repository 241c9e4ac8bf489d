"""This module decides which ports a sandbox has on its loopback, in place of a real network.

An "entrance" is an address and port inside the sandbox at which the host accepts connections. One
entrance is an HTTP proxy, which clients find through the proxy variables. Each of the others leads
to a single allowed `host:port`, for clients such as database drivers that know no proxy. Those
clients find their entrance through the sandbox's own `/etc/hosts`.

A `host:port` gets an entrance if it is a loopback address, or a name with no wildcard and a port
other than 80 and 443. The proxy variables replace the entry's own, so a server that sends HTTP to a
port of its own needs `NO_PROXY=localhost,127.0.0.1` in its `env`.

The certificates in the files that the host's `CA_VARIABLES` name are copied into the sandbox.
`SSL_CERT_DIR` is not, so an entry must give that variable and its folder itself.
"""

import contextlib
import re
from ipaddress import IPv4Address
from typing import TypeAlias

from ..._config.domains import LOCALHOST, Address, Destination, DomainRules

# Maps each entrance to the destination that it leads to, or to None for the HTTP proxy.
Entrances: TypeAlias = dict[tuple[Address, int], Destination | None]

# These are not on 127.0.0.1, so that the server can use any port there.
_PROXY = (IPv4Address("127.255.0.1"), 3128)
_FIRST_FOR_NAMES = IPv4Address("127.255.1.1")
_WEB_PORTS = (80, 443)

_PROXY_URL = f"http://{_PROXY[0]}:{_PROXY[1]}"
PROXY_VARIABLES = {
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), _PROXY_URL),
    **dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), _PROXY_URL),
    "NODE_USE_ENV_PROXY": "1",
}

CA_VARIABLES = (
    "SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO".split()
)
_CERTIFICATE = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END [A-Z ]+-----")
MAX_CA_FILE = 8 * 1024 * 1024


def entrances(rules: DomainRules) -> Entrances:
    """Return the proxy's entrance, and one for each allowed `host:port` that may be plain TCP."""
    found: Entrances = {}
    names: dict[str, Address] = {}
    for rule in rules.allowed:
        if rule.port is None or str(rule.host).startswith("*"):
            continue
        destination = Destination(rule.host, rule.port)
        inside = [address for address in destination.known_addresses if address.is_loopback]
        if isinstance(rule.host, str) and not inside and rule.port not in _WEB_PORTS:
            inside = [names.setdefault(rule.host, _FIRST_FOR_NAMES + len(names))]
        for address in inside:
            found.setdefault((address, rule.port), destination)
    return found | {_PROXY: None}


def hosts_file(ports: Entrances) -> bytes | None:
    """Return the sandbox's `/etc/hosts`, or None if no entrance has a host name."""
    lines = [
        f"{address} {destination.host}\n"
        for (address, _), destination in ports.items()
        if destination and isinstance(destination.host, str)
    ]
    if not lines:
        return None
    lines[:0] = [f"{address} localhost\n" for address in LOCALHOST]
    return "".join(dict.fromkeys(lines)).encode()


def certificates_in(path: str) -> bytes:
    """Return a CA file's certificates without any private key, or b"" on an error. This blocks."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return b"\n".join([*_CERTIFICATE.findall(file.read(MAX_CA_FILE)), b""])
    return b""
