"""The examples for other frameworks, against the mock of the model and a real server process.

All but FastAPI's are skipped unless their framework is installed, as `nox -s frameworks` does.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import httpx2
import pytest
import trio

from tests.support.model_api import Turn, call, mock_api
from tests.support.processes import PATIENCE, children, linux_only, python_process, wait_gone
from tests.support.shell import Shell, last_result
from tests.support.stdio_server import entry

NOTE = "Customers get 10% off."


def needs(module):
    missing = importlib.util.find_spec(module) is None
    return pytest.mark.skipif(missing, reason=f"{module} is missing; run `nox -s frameworks`")


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.env["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # Or it would send traces to OpenAI.
    Path("note.txt").write_text(NOTE)
    return shell


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("pydantic_ai", marks=needs("pydantic_ai")),
        pytest.param("openai_agents", marks=needs("agents")),
        pytest.param("langchain", marks=needs("langchain")),
    ],
)
async def test_a_hosts_tools_in_another_agent(shell, name):
    files = {"command": sys.executable, "args": [str(shell.examples / "servers/files.py"), "."]}
    Path(".mcp.json").write_text(json.dumps({"mcpServers": {"files": files}}))
    reads = [call("mcp__files__read_file", path=path) for path in ("absent.txt", "note.txt")]
    async with mock_api([*reads, "The answer."], strict=False) as api:
        done = await shell.run(f"frameworks/with_{name}.py", "Go.", **api.env)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["The answer."]), done.stderr
    first, second, third = map(json.dumps, api.requests)
    assert "mcp__files__list_files" in first
    assert ("there is no file" in second, NOTE in second, NOTE in third) == (True, False, True)


@linux_only
async def test_fastapi(shell):
    script = [call("mcp__files__read_file", path="note.txt"), "The answer."]
    script += [["A moment.", call("mcp__files__list_files")], Turn("Never", end="hang"), "Again."]
    command = shell.command("frameworks/fastapi_app.py", ".", "--port", "0")
    async with mock_api(script) as api, httpx2.AsyncClient(timeout=PATIENCE) as http:
        process = await trio.lowlevel.open_process(
            command, env=shell.env | api.env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        try:
            log = b""
            while b"(Press CTRL+C" not in log:
                log += (chunk := await process.stderr.receive_some())
                assert chunk, log
            url = log.decode().partition("running on ")[2].split()[0]
            family = children(process.pid)

            assert (await http.get(f"{url}/health")).json() == {"files": "connected"}
            assert (await http.post(f"{url}/ask", json={"prompt": "Go."})).text == "The answer.\n"
            assert last_result(api.requests[1]) == NOTE
            async with http.stream("POST", f"{url}/ask", json={"prompt": "Go."}):
                while len(api.requests) < 4:  # noqa: ASYNC110  # Leave while the model hangs.
                    await trio.sleep(0.01)
            assert (await http.post(f"{url}/ask", json={"prompt": "Go."})).text == "Again.\n"

            # Uvicorn waits for its requests, so this ends only if the abandoned one was cancelled.
            process.send_signal(signal.SIGTERM)
            log += b"".join([chunk async for chunk in process.stderr])
        finally:
            process.kill()
            await process.stderr.aclose()
            await process.wait()
    assert (b"shutdown complete" in log, b"Traceback" in log) == (True, False), log.decode()
    await wait_gone(*family)


@linux_only
@needs("jupyter_client")
async def test_a_notebook_in_a_real_kernel(shell):
    from jupyter_client import KernelManager

    notebook = json.loads((shell.examples / "frameworks/notebook.ipynb").read_text())
    *cells, last = ("".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code")
    server = entry("open('pid', 'a').write(f'{os.getpid()} ')")
    Path(".mcp.json").write_text(json.dumps({"mcpServers": {"s": server}}))
    sales = call("mcp__notebook__sales")

    def run_notebook(env):
        kernel = KernelManager(transport="ipc", ip=os.path.abspath("kernel"))
        kernel.start_kernel(env=env)
        client = kernel.blocking_client()
        client.start_channels()
        client.wait_for_ready(PATIENCE)

        def run(cell):
            printed = []

            def hear(message):
                printed.append(message["content"].get("text", ""))
                if "interrupt me" in printed[-1]:
                    kernel.interrupt_kernel()

            reply = client.execute_interactive(
                cell, timeout=PATIENCE, output_hook=hear, stop_on_error=False
            )
            return reply["content"].get("ename") or "".join(printed).strip()

        try:
            hang = "host.call_tool('mcp__s__run', {'code': 'say(\"interrupt me\")'})"
            opening = "with sync.open_host(sync.HostOptions(stderr=lambda s: print(s, flush=True)))"
            # ipykernel acts on an interrupt of an `await` only when its loop next wakes.
            waiting = """
                import asyncio
                def tick(): asyncio.get_running_loop().call_later(0.05, tick)
                tick(); print('interrupt me', flush=True); await anext(client.receive_messages())
            """
            extra = [f"{opening} as host: {hang}", dedent(waiting), "await ask('Still there?')"]
            return [run(cell) for cell in [*cells, *extra, last]]
        finally:
            client.stop_channels()
            kernel.shutdown_kernel()

    async with mock_api([sales, "Beans.", sales, "Grinders.", "Yes."]) as api:
        outputs = await trio.to_thread.run_sync(run_notebook, shell.env | api.env)
    assert outputs[:4] == ["", "Beans.", "Grinders.", "{'beans': 200, 'cups': 45, 'grinders': 340}"]
    assert outputs[4:] == ["KeyboardInterrupt", "CancelledError", "Yes.", ""]
    assert "grinders" in last_result(api.requests[3])
    await wait_gone(*map(int, Path("pid").read_text().split()))


FASTMCP = """
    import asyncio, contextlib
    from fastmcp import Context, FastMCP
    from trio_mcp_host import aio, sync

    @contextlib.asynccontextmanager
    async def lifespan(server):
        yield {"loop": asyncio.get_running_loop()}
        print("closed")

    server = FastMCP("s", lifespan=lifespan)
    options = aio.HostOptions(mcp_servers={"s": {"type": "sdk", "instance": server}})

    @server.tool
    async def loop_id(context: Context) -> str:
        await asyncio.sleep(0)
        assert context.lifespan_context["loop"] is asyncio.get_running_loop()
        return str(id(asyncio.get_running_loop()))

    async def main():
        async with aio.open_host(options) as host:
            result = await host.call_tool("mcp__s__loop_id")
            print(result.content[0].text == str(id(asyncio.get_running_loop())))

    asyncio.run(main())
    with sync.open_host(options) as host:
        print(host.call_tool("mcp__s__loop_id").is_error)
"""


@needs("fastmcp")
async def test_a_fastmcp_server_runs_on_the_applications_loop():
    async with python_process(FASTMCP) as (process, heard):
        await process.wait()
    assert heard.lines == ["True", "closed", "False", "closed"]
