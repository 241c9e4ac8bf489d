"""An MCP server that reads the files under one folder: `python files.py FOLDER`."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

ROOT = Path(sys.argv[1]).resolve()
READ_ONLY = ToolAnnotations(read_only_hint=True)

server = MCPServer("files")


@server.tool(annotations=READ_ONLY)
def list_files() -> list[str]:
    """List the paths of all files."""
    return sorted(path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*") if path.is_file())


@server.tool(annotations=READ_ONLY)
def read_file(path: str) -> str:
    """Read a text file."""
    file = (ROOT / path).resolve()
    if not file.is_relative_to(ROOT) or not file.is_file():
        raise ToolError(f"there is no file {path!r}; list_files shows them all")
    return file.read_text(encoding="utf-8-sig", errors="replace")


server.run()
