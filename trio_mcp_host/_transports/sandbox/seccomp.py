"""This module builds the seccomp filter, which closes the gaps that namespaces and mounts leave.

The main gap is Unix sockets. A process can connect to one even through a read-only mount, and so
could reach Docker or an SSH agent. A filter cannot see the path that is being connected to, so it
forbids creating Unix sockets at all, except as connected pairs.

The filter is a classic BPF program, assembled here so that libseccomp is not needed.
"""

import errno
import struct
from typing import NamedTuple


class _Machine(NamedTuple):
    """One processor's identifier in `struct seccomp_data`, and its system call numbers."""

    audit_arch: int
    socket: int
    socketpair: int
    # The calls that are always refused. With ptrace or process_vm_writev, the server could make the
    # sandbox's first process leave the group that the host kills. With add_key, request_key or
    # keyctl, it could reach the user's keyring, which has no namespace.
    refused: tuple[int, ...]


MACHINES = {
    "x86_64": _Machine(0xC000003E, 41, 53, (101, 311, 248, 249, 250)),
    "aarch64": _Machine(0xC00000B7, 198, 199, (117, 271, 217, 218, 219)),
}
_IO_URING_SETUP = 425  # Refused, as io_uring can create a socket without calling `socket`.
_FIRST_X32_CALL = 0x40000000
_FAMILIES = (2, 10, 16)  # AF_INET, AF_INET6 and AF_NETLINK, which the network namespace confines.
# SOCK_STREAM and SOCK_SEQPACKET. A datagram socket could send to any path, even as half of a pair.
_PAIR_TYPES = (1, 5)
_TYPE_MASK = 0xF

# The BPF opcodes that are used, and then the offsets of fields in `struct seccomp_data`.
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24


def _op(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """Encode one instruction."""
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


_ALLOW = _op(_RETURN, 0x7FFF0000)
_REFUSE = _op(_RETURN, 0x00050000 | errno.EPERM)


def _when(test: int, value: int, *body: bytes) -> bytes:
    """Encode "run `body` if the loaded value passes `test` against `value`, or else skip it"."""
    code = b"".join(body)
    return _op(test, value, skip_if_false=len(code) // len(_ALLOW)) + code


def _allow_only(values: tuple[int, ...]) -> bytes:
    """Encode "allow the call if the loaded value is one of `values`, or else refuse it"."""
    return b"".join(_when(_IF_EQUAL, value, _ALLOW) for value in values) + _REFUSE


def compile_filter(name: str) -> bytes:
    """Return the filter for a processor in `MACHINES`. Calls of any other ABI are refused."""
    machine = MACHINES[name]
    native = [
        _op(_LOAD, _NUMBER),
        _when(_IF_AT_LEAST, _FIRST_X32_CALL, _REFUSE),
        *(_when(_IF_EQUAL, call, _REFUSE) for call in (*machine.refused, _IO_URING_SETUP)),
        _when(_IF_EQUAL, machine.socket, _op(_LOAD, _FIRST_ARGUMENT), _allow_only(_FAMILIES)),
        _when(
            _IF_EQUAL,
            machine.socketpair,
            _op(_LOAD, _SECOND_ARGUMENT),
            _op(_AND, _TYPE_MASK),
            _allow_only(_PAIR_TYPES),
        ),
        _ALLOW,
    ]
    return _op(_LOAD, _ARCH) + _when(_IF_EQUAL, machine.audit_arch, *native) + _REFUSE
