"""`python -m trio_mcp_host`."""

from ._cli import main

if __name__ == "__main__":
    main()
