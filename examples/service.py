"""A Trio service whose requests share one host, so that its servers start only once.

    python service.py FOLDER 8000
    echo "What is in here?" | nc -N 127.0.0.1 8000

It has no authentication: whoever can reach the port can read the folder, and use your model.
"""

import argparse
import contextlib
import functools
import sys
from pathlib import Path

import trio

from trio_mcp_host import (
    AgentOptions,
    Host,
    HostError,
    HostOptions,
    ResultMessage,
    StdioServer,
    open_host,
    query,
)

FILES = Path(__file__).parent / "servers" / "files.py"
OPTIONS = AgentOptions(allowed_tools=["mcp__files__*"], max_turns=10)
MAX_QUESTION_BYTES = 4096
REQUEST_SECONDS = 120


async def answer(host: Host, question: str) -> str:
    try:
        async with query(prompt=question, options=OPTIONS, host=host) as messages:
            [result] = [m async for m in messages if isinstance(m, ResultMessage)]
    except HostError as error:  # One request's failure must not end the service.
        return f"Error: {error}"
    return result.result or ""


async def handle(host: Host, stream: trio.SocketStream) -> None:
    # The deadline cancels this request's model turn or tool call. The host carries on.
    with trio.move_on_after(REQUEST_SECONDS), contextlib.suppress(trio.BrokenResourceError):
        question = b""
        async for data in stream:
            question += data
            if len(question) > MAX_QUESTION_BYTES:
                await stream.send_all(b"Error: the question is too long\n")
                return
        reply = await answer(host, question.decode(errors="replace"))
        await stream.send_all(f"{reply}\n".encode(errors="replace"))


async def main(folder: str, port: int) -> None:
    servers = {"files": StdioServer(sys.executable, [FILES, folder])}
    async with open_host(HostOptions(mcp_servers=servers)) as host:
        [listener] = await trio.open_tcp_listeners(port, host="127.0.0.1")
        print("Listening on port", listener.socket.getsockname()[1], flush=True)
        await trio.serve_listeners(functools.partial(handle, host), [listener])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("port", type=int)
    args = parser.parse_args()
    try:
        trio.run(main, args.folder, args.port)
    except* KeyboardInterrupt:
        print("Stopped.")
