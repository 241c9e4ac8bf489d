"""The `trio-mcp-host` command. It is built on the public API alone."""

from . import signals


def main() -> None:
    signals.exit_at_once()  # First, because much of a short run is spent importing.
    from .commands import cli

    cli(prog_name="trio-mcp-host")
