"""An MCP server with one tool, whose answer no model can guess."""

import sys

from mcp.server import MCPServer

server = MCPServer("lockers")


@server.tool()
def get_locker_code(owner: str) -> str:
    """Get the code of the locker that belongs to a person."""
    return f"The code of {owner}'s locker is {sys.argv[1]}."


server.run()
