"""This module lets the host listen on ports inside a sandbox's network namespace.

That namespace has only a loopback interface, and the host cannot enter it without leaving its own.
But a socket stays in the namespace where it was created, whichever process holds it. So a
short-lived "launcher" process joins the namespace, listens on each entrance, and passes the
listening sockets to the host over a Unix socket. Bubblewrap delays the server until that is done.

The launcher joins only the sandbox's user and network namespaces, and not its file system or its
processes. So the sandbox needs no Python, and the server inherits nothing from the launcher.
"""

import contextlib
import ipaddress
import os
import shutil
import socket
import sys
from collections.abc import Callable

import trio

from ..._config.domains import Destination, DomainRules, Refusal
from ..._jsonrpc.transport import ServerEndpoint
from ..._values import original_environ
from .. import platform
from .entrances import CA_VARIABLES, PROXY_VARIABLES, certificates_in, entrances, hosts_file
from .outbound import Outbound
from .paths import real, refusal
from .proxy import SandboxProxy

_CA_FOLDER = "/dev/.certificates"  # No entry can mount anything over /dev.
_READY = b"ready"
_MAX_REPORT = 1024

# The launcher's program. Its arguments are the descriptor on which bubblewrap reports the sandbox's
# process id, the descriptor of the channel to the host, and then pairs of address and port. It
# delays the server's start, so it imports only modules that are built in or written in C. It is a
# string because a frozen program has no source files.
_LAUNCHER = r"""
import _socket, fcntl, posix, sys
NS_GET_USERNS, IP_FREEBIND = 0xB701, 15
status, channel = int(sys.argv[1]), _socket.socket(fileno=int(sys.argv[2]))

if not (setns := getattr(posix, "setns", None)):  # Python 3.11.
    import _ctypes
    def setns(*arguments):
        if _ctypes.call_function(_ctypes.dlsym(_ctypes.dlopen(None), "setns"), arguments):
            raise OSError(0, "setns failed")

def number(name):
    return int(report.partition(b'"%s":' % name)[2].replace(b",", b" ").split()[0])

report = b""
while b"}" not in report:
    report += posix.read(status, 4096) or sys.exit()
try:
    network = posix.open(f"/proc/{number(b'child-pid')}/ns/net", posix.O_RDONLY)
    if posix.fstat(network).st_ino != number(b"net-namespace"):
        sys.exit()  # The sandbox has ended, and another process has its id.
    setns(fcntl.ioctl(network, NS_GET_USERNS), 0)
    setns(network, 0)
    for address, port in zip(sys.argv[3::2], sys.argv[4::2]):
        try:
            listener = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
        except OSError:
            if ":" in address:  # This kernel has no IPv6.
                continue
            raise
        listener.setsockopt(_socket.IPPROTO_IP, IP_FREEBIND, 1)  # The loopback may not be up yet.
        listener.bind((address, int(port)))
        listener.listen(_socket.SOMAXCONN)
        descriptor = listener.fileno().to_bytes(4, sys.byteorder)
        channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
    channel.send(b"ready")
except OSError as error:
    channel.send(error.strerror.encode())
posix._exit(0)
"""


class Network:
    """One sandbox's network.

    Call `start_launcher` and `add_files`, start bubblewrap with `options`, `descriptors` and
    `variables`, and then call `serve`. Whatever this opens is closed by the stack `held`, once the
    sandbox has ended.
    """

    def __init__(
        self, endpoint: ServerEndpoint, guard: platform.Guard, held: contextlib.ExitStack
    ) -> None:
        sandbox = endpoint.config.sandbox
        assert sandbox
        self._rules = rules = DomainRules.parse(sandbox.allowed_domains, sandbox.denied_domains)
        self._endpoint = endpoint
        self._guard = guard
        self._held = held
        self._entrances = entrances(rules)
        self._launcher: trio.Process | None = None
        # Bubblewrap's options, the descriptors that they name, and the server's variables.
        self.options: list[str] = []
        self.descriptors: list[int] = []
        self.variables = dict(PROXY_VARIABLES)

    async def start_launcher(self, until_started: contextlib.ExitStack) -> None:
        """Start the launcher early, so that Python loads while the sandbox is planned and built.

        `until_started` closes the descriptors that the host needs only until bubblewrap has
        started.
        """
        status, status_writer = _pipe(self._held, until_started)
        gate, self._gate = _pipe(until_started, self._held)
        self.options += ["--json-status-fd", str(status_writer), "--block-fd", str(gate)]
        self.descriptors += [status_writer, gate]
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel = self._held.enter_context(trio.socket.from_stdlib_socket(ours))
        with theirs:
            theirs.setblocking(True)
            passed = [status, theirs.fileno()]
            ports = [part for entrance in self._entrances for part in entrance]
            command = [_python(), "-I", "-S", "-c", _LAUNCHER, *map(str, passed + ports)]
            env = {k: v for k, v in original_environ().items() if k == "LD_LIBRARY_PATH"}
            self._launcher = await self._guard.spawn(command, env, os.sep, passed)

    def add_files(self, in_memory: Callable[[bytes], int]) -> None:
        """Give the sandbox its `/etc/hosts` and the user's CA certificates. This blocks.

        `in_memory` stores bytes in a file with no name, and returns its descriptor.
        """

        def add(option: str, content: bytes, path: str) -> None:
            self.descriptors.append(descriptor := in_memory(content))
            self.options += [option, str(descriptor), path]

        if hosts := hosts_file(self._entrances):
            add("--ro-bind-data", hosts, str(real("/etc/hosts")))
        env = self._endpoint.settings.env if self._rules.allowed else {}
        copies: dict[str, str] = {}  # The variables often name one file, which is large.
        for name in CA_VARIABLES:
            if (path := env.get(name)) and name not in self._endpoint.config.env:
                if path not in copies:
                    copies[path] = f"{_CA_FOLDER}/{len(copies)}.pem"
                    add("--file", certificates_in(path), copies[path])
                self.variables[name] = copies[path]

    async def serve(self) -> None:
        """Let the server start, and carry its connections until cancelled.

        Raises `ConnectionLost` if the launcher could not listen, and the server then never starts.
        The wait for the launcher is bounded by the deadline of the connection attempt.
        """
        listeners = await self._receive_listeners()
        with contextlib.suppress(BrokenPipeError):  # Bubblewrap has exited, and reports why.
            os.write(self._gate, b".")
        await self.end_launcher()
        outbound = Outbound(self._rules, self._endpoint.settings.env, self._report)
        await SandboxProxy(outbound).serve(listeners)

    async def end_launcher(self) -> None:
        launcher, self._launcher = self._launcher, None
        if launcher:
            self._guard.release(launcher)
            await platform.reap(launcher)

    async def _receive_listeners(self) -> dict[trio.socket.SocketType, Destination | None]:
        """Collect the launcher's sockets, each with its destination, or None for the proxy."""
        listeners: dict[trio.socket.SocketType, Destination | None] = {}
        while True:
            report, passed, _, _ = await self._channel.recvmsg(
                _MAX_REPORT, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
            )
            if report == _READY:
                return listeners
            if not passed:
                cause = report.decode(errors="replace") or "its launcher ended early"
                raise refusal(
                    f"its sandbox's network could not be set up: {cause}",
                    "check that this user may call setns, and has descriptors to spare",
                )
            descriptor = int.from_bytes(passed[0][2], sys.byteorder)
            listener = self._held.enter_context(trio.socket.socket(fileno=descriptor))
            address, port = listener.getsockname()[:2]
            listeners[listener] = self._entrances[ipaddress.ip_address(address), port]

    def _report(self, destination: Destination, refused: Refusal) -> None:
        self._endpoint.on_refused_host(str(destination), refused.reason)


def _pipe(
    reader_owner: contextlib.ExitStack, writer_owner: contextlib.ExitStack
) -> tuple[int, int]:
    reader, writer = os.pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    return reader, writer


def _python() -> str:
    """Return an interpreter for the launcher. In a frozen program, `sys.executable` is not one."""
    if sys.executable and not hasattr(sys, "frozen"):
        return sys.executable
    if found := shutil.which("python3", path=os.defpath):
        return found
    raise refusal("a frozen program needs python3 to set up a sandbox", "install it in /usr/bin")
