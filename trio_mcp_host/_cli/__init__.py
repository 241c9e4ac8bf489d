"""This package is the `trio-mcp-host` command. It uses only the library's public API.

`commands.py` declares the commands and their options. Each command's work is an async function in
another module, which takes a `Terminal`, a `Sources` and the command's arguments, and returns the
exit code. `launch.py` runs that function.
"""

from . import signals


def main() -> None:
    """Run the command line in `sys.argv`, and exit."""
    # This comes first, since a Ctrl-C may well arrive during the imports below.
    signals.exit_at_once()
    from .commands import cli

    cli(prog_name="trio-mcp-host")
