"""Give the model Python functions as tools. They run in this process, and share its state.

python in_process.py "Reserve two grinders, if we have them."
"""

import argparse
from typing import Annotated, Any, TypedDict

import trio

from trio_mcp_host import (
    AgentOptions,
    ResultMessage,
    ToolAnnotations,
    create_sdk_mcp_server,
    query,
    tool,
)

stock = {"beans": 40, "grinder": 3}


class Reservation(TypedDict):
    item: Annotated[str, "A name from list_stock"]
    count: int


@tool("list_stock", "List the items in stock", {}, ToolAnnotations(readOnlyHint=True))
async def list_stock(_: dict[str, Any]) -> str:
    return "\n".join(f"{item}: {count}" for item, count in stock.items())


@tool("reserve", "Take items out of stock for a customer", Reservation)
async def reserve(order: Reservation) -> str:
    item, count = order["item"], order["count"]
    if not 0 < count <= stock.get(item, 0):
        # The model reads this as an error result, and can try something else.
        raise ValueError(f"cannot reserve {count} of {item}; we have {stock.get(item, 0)}")
    stock[item] -= count
    return "Reserved."


async def main(prompt: str) -> None:
    shop = create_sdk_mcp_server("shop", tools=[list_stock, reserve], timeout=5000)  # In ms.
    options = AgentOptions(mcp_servers={"shop": shop}, allowed_tools=["mcp__shop__*"])
    async for message in query(prompt=prompt, options=options):
        if isinstance(message, ResultMessage):
            print(message.result)
    print("Left in stock:", stock)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    args = parser.parse_args()
    trio.run(main, args.prompt)
