"""The stdio server that both packages talk to."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("words", version="2.0")


@server.tool(structured_output=False, annotations=ToolAnnotations(read_only_hint=True))
def shout(text: str) -> str:
    """Return the text in capitals."""
    return text.upper()


@server.tool(structured_output=False)
def refuse() -> str:
    """Fail."""
    raise ToolError("not today")


server.run()
