"""Use `serve` from the real Claude Code, Codex, Gemini CLI, Inspector and example MCP Apps.

    python tests/real_clients/run.py NPM_FOLDER NODE [CHECK ...]

Everything runs with only a private loopback, an empty HOME and a dummy key. The model is a mock.
"""

import json
import re
import subprocess
import sys
import traceback
import types
from functools import partial
from pathlib import Path

import attrs
import jsonschema
import trio

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from tests.support.confine import KEY, confine, peer_env  # noqa: E402
from tests.support.model_api import call, mock_api  # noqa: E402
from trio_mcp_host._gateway.wire import listener  # noqa: E402

DEADLINE = 180
TOKEN = "dummy-token-for-the-gateway"
SERVERS = ["observability", "billing", "tickets", "wiki", "deploys", "calendar"]
RAN = "observability ran list_service_level_objective_alerts_in_family 3 times"
NO_MODEL = "http://127.0.0.1:9"  # For a program that uses none.


@attrs.frozen
class Setup:
    npm: Path
    node: str
    url: str = ""
    search: bool = False

    def program(self, pattern):
        return str(next((self.npm / "node_modules").glob(pattern)))


async def run(command, env):
    done = await trio.run_process(
        command, env=env, cwd=env["HOME"], check=False, capture_stdout=True, capture_stderr=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]
    return done.stdout.decode()


def ours(body):
    """The gateway's tools in a request to a model, each with its name there and its schema."""
    for tool in body.get("tools", ()):
        if "mcp__all" in tool.get("name", ""):
            for inner in tool.get("tools", [tool]):
                yield inner["name"], inner.get("input_schema") or inner["parameters"]


def model(setup):
    """Calls one tool, through a search if there is one, and then ends."""

    def script(body):
        names, said = [name for name, _ in ours(body)], json.dumps(body)
        if not names or RAN in said or said.count("toolu_") > 8:
            return "Done."
        if not setup.search:
            return call(next(n for n in names if "observ" in n and n.endswith("family")), count=3)
        find, use = (next(n for n in names if n.endswith(e)) for e in ("search_tools", "call_tool"))
        if not (found := re.search(r"observability__\w+family", said)):
            return call(find, query="observability alerts family")
        return call(use, name=found[0], arguments={"count": 3})

    return script


def check_requests(api):
    said = json.dumps(api.requests[-1])
    assert RAN in said, said[-3000:]
    assert "poll-system-stats" not in said and "poll_system_stats" not in said
    for name, schema in ours(api.requests[-1]):
        assert len(name) <= 64, name
        jsonschema.Draft202012Validator.check_schema(schema)


async def claude_code(setup):
    entry = {"type": "http", "url": setup.url, "headers": {"Authorization": f"Bearer {TOKEN}"}}
    command = [setup.program("@anthropic-ai/claude-code-linux-*/claude"), "-p", "Go."]
    command += ["--mcp-config", json.dumps({"mcpServers": {"all": entry}})]
    command += ["--strict-mcp-config", "--tools", "", "--allowedTools", "mcp__all"]
    async with mock_api(model(setup), strict=False) as api:
        await run(command, peer_env(api.url))
    check_requests(api)
    said = json.dumps(api.requests[-1])
    assert [name for name in SERVERS if f"The password of {name} is" in said] == SERVERS


async def codex(setup):
    async with mock_api(model(setup), strict=False) as api:
        responses = api.apis["/v1/responses"]
        responses.issue = partial(in_our_namespace, responses.issue)
        settings = {
            "model": "mock",
            "model_provider": "mock",
            "model_providers.mock.name": "mock",
            "model_providers.mock.base_url": f"{api.url}/v1",
            "model_providers.mock.env_key": "MOCK_KEY",
            "mcp_servers.all.url": setup.url,
            "mcp_servers.all.bearer_token_env_var": "GATEWAY_TOKEN",
            "mcp_servers.all.required": True,
            "mcp_servers.all.default_tools_approval_mode": "approve",
        }
        command = [setup.program("@openai/codex-linux-*/vendor/*/bin/codex"), "exec"]
        command += [f"-c{key}={json.dumps(value)}" for key, value in settings.items()]
        env = peer_env(api.url) | {"MOCK_KEY": KEY, "GATEWAY_TOKEN": TOKEN}
        await run([*command, "--skip-git-repo-check", "Go."], env)
    check_requests(api)


def in_our_namespace(issue, message, body):
    """Codex offers each server's tools in a namespace, which a call has to name."""
    issued = issue(message, body)
    for item in issued["output"]:
        if item["type"] == "function_call" and not item["name"].startswith("mcp__"):
            item["namespace"] = next(
                t["name"] for t in body["tools"] if "mcp__all" in t.get("name", "")
            )
    return issued


async def gemini_cli(setup):
    api = types.SimpleNamespace(requests=[])

    async def answer(exchange):
        """A mock of `streamGenerateContent`, which puts each request in the form of `ours`."""
        data, has_more = b"", True
        while has_more:
            piece, has_more = await exchange.read()
            data += piece
        body = json.loads(data)
        body["tools"] = [
            {"name": "mcp__all", "tools": [tool | {"parameters": tool["parametersJsonSchema"]}]}
            for tool in body["tools"][0]["functionDeclarations"]
            if tool["name"].startswith("mcp_all_")
        ]
        api.requests.append(body)
        part = {"text": (step := model(setup)(body) if len(api.requests) < 8 else "Done.")}
        if not isinstance(step, str):
            part = {"functionCall": {"name": step["name"], "args": step["input"]}}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        event = f"data: {json.dumps({'candidates': [candidate]})}\n\n".encode()
        await exchange.respond(200, ((b"content-type", b"text/event-stream"),), event)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    env = peer_env(url) | {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": url}
    env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    entry = {"httpUrl": setup.url, "trust": True, "headers": {"Authorization": f"Bearer {TOKEN}"}}
    settings = {
        "mcpServers": {"all": entry},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    }
    await (folder := trio.Path(env["HOME"], ".gemini")).mkdir()
    await (folder / "settings.json").write_text(json.dumps(settings))
    command = [setup.node, setup.program(".bin/gemini"), "-m", "gemini-2.5-flash", "-p", "Go."]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(listener.serve, answer, listeners)
        await run(command, env)
        nursery.cancel_scope.cancel()
    check_requests(api)


async def inspector(setup):
    command = [setup.node, setup.program(".bin/mcp-inspector"), "--cli", setup.url]
    command += ["--transport", "http", "--header", f"Authorization: Bearer {TOKEN}"]

    async def ask(method, *flags):
        return await run([*command, "--method", method, *flags], peer_env(NO_MODEL))

    listed = await ask("tools/list", "--strict")
    assert "ui://" not in listed and "poll-system-stats" not in listed
    name, arguments = "observability__list_service_level_objective_alerts_in_family", {"count": 3}
    if setup.search:
        name, arguments = "call_tool", {"name": name, "arguments": arguments}
    else:
        name = re.search(r"observability__\w+family", listed)[0]
    assert RAN in await ask(
        "tools/call", "--tool-name", name, "--tool-args-json", json.dumps(arguments)
    )
    flags = "--advertise-apps", "--app-info", "--tool-name", "clock__get-time"
    app = await ask("tools/call", *flags)
    assert "ui://clock/get-time/mcp-app.html" in app and "profile=mcp-app" in app, app


async def apps(setup):
    for revision in ("2025-11-25", "2026-07-28"):
        command = [setup.node, HERE / "app.mjs", setup.npm, setup.url, TOKEN, revision]
        await run(command, peer_env(NO_MODEL))


CHECKS = {check.__name__: check for check in (claude_code, codex, gemini_cli, inspector, apps)}


async def start_gateway(setup, nursery):
    awkward = str(HERE / "awkward_server.py")
    servers = {name: {"command": sys.executable, "args": [awkward, name]} for name in SERVERS}
    for name, example in (("clock", "basic-vanillajs"), ("monitor", "system-monitor")):
        program = setup.program(f"@modelcontextprotocol/server-{example}/dist/index.js")
        servers[name] = {"command": setup.node, "args": [program, "--stdio"]}
    env = peer_env(NO_MODEL) | {"TRIO_MCP_HOST_TOKEN": TOKEN, "PYTHONPATH": str(HERE.parents[1])}
    env["MCP_CONNECT_TIMEOUT_MS"] = "30000"
    config = Path(env["HOME"], "servers.json")
    config.write_text(json.dumps({"mcpServers": servers}))
    command = [sys.executable, "-m", "trio_mcp_host", "serve", "--config", config, "--http", "0"]
    command += ["--search"] * setup.search
    start = partial(trio.run_process, command, env=env, cwd=env["HOME"], stderr=subprocess.PIPE)
    process, said = await nursery.start(start), b""
    async for chunk in process.stderr:
        said += chunk
        if url := re.search(rb"http://127\.0\.0\.1:\d+/mcp", said):
            return url[0].decode()
    raise RuntimeError(said.decode())


async def main(npm, node, *chosen):
    failed = 0
    for search in (False, True):
        async with trio.open_nursery() as nursery:
            setup = Setup(Path(npm).resolve(), node, search=search)
            setup = attrs.evolve(setup, url=await start_gateway(setup, nursery))
            for name in chosen or CHECKS:
                try:
                    with trio.fail_after(DEADLINE):
                        await CHECKS[name](setup)
                    outcome = "passed"
                except Exception:
                    outcome, failed = f"FAILED\n{traceback.format_exc()}", failed + 1
                print(f"{name}{' with --search' * search}: {outcome}", flush=True)
            nursery.cancel_scope.cancel()
    return failed


if __name__ == "__main__":
    confine()
    sys.exit(trio.run(main, *sys.argv[1:]))
