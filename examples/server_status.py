"""Tell the user which servers of a config file failed or need a login, and go on with the rest.

python server_status.py .mcp.json
"""

import argparse

import trio

from trio_mcp_host import HostOptions, open_host


async def main(config: str) -> None:
    async with open_host(HostOptions(mcp_servers=config, strict_mcp_config=True)) as host:
        for name in host.servers:
            server = await host.wait_ready(name)  # `pending` is no failure: wait for the outcome.
            match server.status:
                case "failed":
                    print(f"{name} failed: {server.error}")
                case "needs-auth":
                    print(f"{name} needs a token in its headers, or `trio-mcp-host login`")
                case status:
                    print(f"{name} is {status}")
        print("Tools that can be used:", ", ".join(host.tools) or "none")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("config")
    args = parser.parse_args()
    trio.run(main, args.config)
