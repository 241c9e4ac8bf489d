"""A worker that keeps no conversation itself, so that any number of them can take turns at one.

DATABASE_URL=postgres://... python worker.py [CONFIG]

Each line of stdin is a job: {"prompt": "...", "conversation": ID}, without the id for a new one.
Each line of stdout has that conversation's id, and its answer or error. CONFIG lists the servers.
"""

import json
import os
import sys

import trio
from store import PostgresSessionStore

from trio_mcp_host import (
    AgentOptions,
    Host,
    HostError,
    HostOptions,
    ResultMessage,
    open_host,
    query,
)

FILED_UNDER = "/"  # Conversations are filed by `cwd`, so every worker needs the same one.


async def answer(host: Host, store: PostgresSessionStore, job: dict[str, str]) -> dict[str, object]:
    # The store does not know about users. A real service checks here who owns the conversation.
    conversation = job.get("conversation")
    options = AgentOptions(
        session_store=store,
        resume=conversation,
        allowed_tools=[f"mcp__{server}__*" for server in host.servers],
    )
    result = None
    try:
        async with query(prompt=job["prompt"], options=options, host=host) as messages:
            async for message in messages:
                if isinstance(message, ResultMessage):
                    conversation, result = message.session_id, message.result
    except HostError as error:
        return {"conversation": conversation, "error": str(error)}
    return {"conversation": conversation, "answer": result}


async def main(url: str, config: str | None) -> None:
    store = PostgresSessionStore(url)
    await store.create_table()
    options = HostOptions(mcp_servers=config or {}, setting_sources=[], cwd=FILED_UNDER)
    async with open_host(options) as host:
        while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            print(json.dumps(await answer(host, store, json.loads(line))), flush=True)


if __name__ == "__main__":
    # Remove it from the environment, so that no server inherits the database's password.
    url = os.environ.pop("DATABASE_URL", None) or sys.exit("Set DATABASE_URL.")
    trio.run(main, url, os.path.abspath(sys.argv[1]) if sys.argv[1:] else None)
