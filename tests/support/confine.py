"""Keeps `claude-agent-sdk`, which bundles a whole coding agent, from the network and your keys.

A script calls `confine()` first, then starts its mock of the model API, and then runs the peer
with `env=peer_env(api.url)`. This needs Linux, `unshare` and `ip`.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from urllib.parse import urlsplit

KEY = "dummy-key-for-the-mock"

_OUTSIDE = "TRIO_MCP_HOST_OUTER_NETWORK"


def _network():
    return os.readlink("/proc/self/ns/net")


def _is_confined():
    """In a namespace of our own, whose loopback has none of the machine's services on it."""
    if _OUTSIDE not in os.environ or os.environ[_OUTSIDE] == _network():
        return False
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def confine():
    """Run this script again with only a private loopback, an empty HOME and no environment.

    It returns in that second run. The first exits with the second's status.
    """
    if _is_confined():
        return
    unshare, ip = shutil.which("unshare"), shutil.which("ip") or shutil.which("/usr/sbin/ip")
    if not unshare or not ip or _OUTSIDE in os.environ:
        sys.exit("The peer runs only in a loopback-only network namespace, and none could be made.")
    namespace = [unshare, "--net"] if os.geteuid() == 0 else [unshare, "--net", "--map-root-user"]
    loopback_up = ["/bin/sh", "-c", '"$0" link set lo up && exec "$@"', ip]
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "TMPDIR": home, "PATH": os.defpath, _OUTSIDE: _network()}
        command = [*namespace, *loopback_up, sys.executable, *sys.orig_argv[1:]]
        sys.exit(subprocess.run(command, env=env).returncode)


def peer_env(api_url):
    """The whole environment for one run of the peer. Use its new, empty HOME as the folder too."""
    if not _is_confined():
        raise RuntimeError("refusing to run the peer unconfined; call confine() first")
    if urlsplit(api_url).hostname != "127.0.0.1":
        raise RuntimeError("the peer may talk only to a mock on 127.0.0.1")
    home = tempfile.mkdtemp()  # Inside the folder that `confine` removes.
    return {
        "HOME": home,
        "TMPDIR": home,
        "PATH": os.defpath,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": api_url,
    }
