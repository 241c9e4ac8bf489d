"""The code-mode part of compare.py: three jobs, each done with direct calls and with a program.

The model is a script. Without code mode it takes the fewest turns that the job allows, reads each
row once and makes no mistake. A real model would therefore be sent more data.
"""

import json

import attrs

from tests.support.model_api import call, mock_api
from trio_mcp_host import AgentOptions, query, tool
from trio_mcp_host.models import AnthropicModel
from trio_mcp_host.testing import FakeServer

PAGE = 1000  # Rows in one result. This many fit under the default limit on a result's size.
ORDERS = [
    {
        "id": n,
        "customer": f"customer{n * 7919 % 1000}@example.com",
        "total": n * 104729 % 100000 / 100,
        "status": "paid" if n % 40 else "late",
    }
    for n in range(5000)
]
LATE = [order["id"] for order in ORDERS[:2000] if order["status"] == "late"]


@attrs.frozen
class Job:
    prompt: str
    tools: str  # The query of the tool search with which both ways begin.
    turns: list
    program: str
    target: float | None = None


def pages(rows):
    return [call("mcp__shop__list_orders", offset=start) for start in range(0, rows, PAGE)]


JOBS = {
    "move 5,000 rows": Job(
        "Copy all 5,000 orders to the archive.",
        "list_orders,archive_orders",
        [
            pages(5000),
            [
                call("mcp__shop__archive_orders", orders=ORDERS[start : start + PAGE])
                for start in range(0, 5000, PAGE)
            ],
        ],
        """
for offset in range(0, 5000, 1000):
    orders = await call_tool("mcp__shop__list_orders", {"offset": offset})
    print(await call_tool("mcp__shop__archive_orders", {"orders": orders}))
""",
        0.05,
    ),
    "filter 2,000 rows, and call for 50": Job(
        "Send a reminder for each late order among the first 2,000.",
        "list_orders,remind",
        [pages(2000), [call("mcp__shop__remind", id=id) for id in LATE]],
        """
import asyncio
orders = []
for offset in (0, 1000):
    orders += await call_tool("mcp__shop__list_orders", {"offset": offset})
late = [order["id"] for order in orders if order["status"] == "late"]
await asyncio.gather(*[call_tool("mcp__shop__remind", {"id": id}) for id in late])
print(len(late), "reminders sent")
""",
        0.05,
    ),
    "three dependent calls": Job(
        "Send a reminder for the first order of the customer who placed order 1040.",
        "get_order,first_order,remind",
        [
            call("mcp__shop__get_order", id=1040),
            call("mcp__shop__first_order", customer=ORDERS[1040]["customer"]),
            call("mcp__shop__remind", id=40),
        ],
        """
order = await call_tool("mcp__shop__get_order", {"id": 1040})
first = await call_tool("mcp__shop__first_order", {"customer": order["customer"]})
await call_tool("mcp__shop__remind", {"id": first["id"]})
""",
    ),
}


def shop(changes):
    @tool("list_orders", "List 1,000 orders: id, customer, total and status.", {"offset": int})
    async def list_orders(given):
        return json.dumps(ORDERS[given["offset"] :][:PAGE], separators=(",", ":"))

    @tool("get_order", "Get one order.", {"id": int})
    async def get_order(given):
        return json.dumps(ORDERS[given["id"]])

    @tool("first_order", "Get a customer's first order.", {"customer": str})
    async def first_order(given):
        return json.dumps(next(o for o in ORDERS if o["customer"] == given["customer"]))

    @tool("archive_orders", "Add orders to the archive.", {"orders": list})
    async def archive_orders(given):
        changes.extend(given["orders"])
        return f"Archived {len(given['orders'])} orders."

    @tool("remind", "Remind an order's customer to pay.", {"id": int})
    async def remind(given):
        changes.append(given["id"])
        return "Sent."

    return FakeServer([list_orders, get_order, first_order, archive_orders, remind])


async def sent_for(job, *, code_mode):
    """Run a job. Return the size in bytes of each request to the model, and the job's changes."""
    changes, search = [], call("ToolSearch", query=f"select:{job.tools}")
    turns = [call("RunCode", code=job.program)] if code_mode else job.turns
    async with mock_api([search, *turns, "Done."]) as api:
        options = AgentOptions(
            model=AnthropicModel("mock", env=api.env, context_window=10**6),  # No compaction.
            mcp_servers={"shop": shop(changes)},
            allowed_tools=["mcp__shop"],
            setting_sources=(),
            code_mode=code_mode,
        )
        *_, result = [message async for message in query(prompt=job.prompt, options=options)]
    assert (result.result, api.refusals) == ("Done.", [])
    return [int(headers["content-length"]) for headers in api.headers], changes
