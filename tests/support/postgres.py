"""A real PostgreSQL of one test's own, on loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import tempfile
from pathlib import Path

import attrs

from tests.support.outside import program

DEADLINE = 60
NOBODY = 65534


@attrs.frozen
class Database:
    url: str

    def sql(self, statements):
        """The rows, one a line, with `|` between columns."""
        options = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]
        return _run(program("psql"), *options, "--command", statements, self.url)


def _run(*command, **options):
    done = subprocess.run(
        command,
        env={"PATH": os.defpath, "LC_ALL": "C"},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def postgres():
    initdb, pg_ctl = program("initdb"), program("pg_ctl")
    password = secrets.token_hex()
    # Not under pytest's own folder, which another user cannot enter.
    with tempfile.TemporaryDirectory() as folder:
        owner = {"cwd": folder}
        Path(folder, "password").write_text(password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            owner |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            for path in (folder, Path(folder, "password")):
                os.chown(path, NOBODY, NOBODY)
        login = ["--username=test", "--auth=scram-sha-256", "--pwfile=password"]
        _run(initdb, "--pgdata=data", "--no-sync", "--encoding=UTF8", *login, **owner)

        # Holding the port, bound but not listening, keeps it from being given to anyone else.
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            port = reservation.getsockname()[1]
            settings = f"-F -h 127.0.0.1 -p {port} -k ''"
            _run(pg_ctl, "start", "--pgdata=data", "--log=log", "-o", settings, **owner)
        try:
            yield Database(f"postgres://test:{password}@127.0.0.1:{port}/postgres?sslmode=disable")
        finally:
            _run(pg_ctl, "stop", "--pgdata=data", "--mode=immediate", **owner)
