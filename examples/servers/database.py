"""An MCP server that reads one SQLite database: `python database.py FILE`."""

import contextlib
import sqlite3
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

URI = f"{Path(sys.argv[1]).resolve().as_uri()}?mode=ro"
READ_ONLY = ToolAnnotations(read_only_hint=True)
MAX_ROWS = 200

server = MCPServer("database")


@server.tool(annotations=READ_ONLY)
def list_tables() -> str:
    """List the database's tables and their columns."""
    return query("SELECT name, sql FROM sqlite_schema WHERE type = 'table'")


@server.tool(annotations=READ_ONLY)
def query(sql: str) -> str:
    """Run an SQL query on the SQLite database, and return its rows."""
    try:
        with contextlib.closing(sqlite3.connect(URI, uri=True)) as database:
            database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # ATTACH could write other files.
            cursor = database.execute(sql)
            header = [column[0] for column in cursor.description or ()]
            rows = cursor.fetchmany(MAX_ROWS + 1)
    except sqlite3.Error as error:
        raise ToolError(str(error)) from None
    if len(rows) > MAX_ROWS:
        raise ToolError(f"that is more than {MAX_ROWS} rows; add a LIMIT")
    return "\n".join(" | ".join(map(str, row)) for row in [header, *rows])


server.run()
