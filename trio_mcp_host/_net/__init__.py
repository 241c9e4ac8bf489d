"""This package connects to HTTP servers, for both MCP and model APIs. Start with `pool.py`."""
