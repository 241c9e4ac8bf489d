"""The `trio-mcp-host` command."""
