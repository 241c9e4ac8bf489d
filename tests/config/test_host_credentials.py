"""The host's own credentials reach no server, and a key in a URL's path reaches no reader."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.remote_server import RemoteServer
from trio_mcp_host import ConfigError, HostOptions, open_host
from trio_mcp_host.models import AnthropicModel

KEY = "k7Qx92mZ"
CREDENTIALS = [
    ("ANTHROPIC_CUSTOM_HEADERS", f"a: b\nX-Tenant: {KEY}"),
    ("OPENAI_CUSTOM_HEADERS", f"X-Tenant: Basic {KEY}"),
    ("ANTHROPIC_BASE_URL", f"https://me:{KEY}@model.test"),
    ("ANTHROPIC_FOUNDRY_BASE_URL", f"https://{KEY}@model.test"),
    ("OPENAI_BASE_URL", f"https://model.test/v1?code={KEY}"),
    ("AZURE_OPENAI_API_KEY", KEY),
    ("AZURE_OPENAI_AD_TOKEN", KEY),
    ("ANTHROPIC_FOUNDRY_API_KEY", KEY),
    ("AWS_BEARER_TOKEN_BEDROCK", KEY),
    ("TRIO_MCP_HOST_TOKEN", KEY),
]


async def status_of(entry, **env):
    Path(".mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    async with open_host(HostOptions(env=env)) as host:
        return await host.wait_ready("s")


def program(code, **fields):
    return {"command": sys.executable, "args": ["-S", "-c", f"import os, sys; {code}"], **fields}


@pytest.mark.slow
async def test_a_program_inherits_none():
    entry = program("open('seen', 'w').write(repr(os.environ))")
    await status_of(entry, **dict(CREDENTIALS), AWS_BEDROCK_BASE_URL="https://plain.test")
    seen = Path("seen").read_text()
    assert KEY not in seen
    assert "https://plain.test" in seen


@pytest.mark.parametrize(("name", "value"), CREDENTIALS)
async def test_a_file_cannot_send_one(nursery, name, value):
    server = await RemoteServer().start(nursery)
    status = await status_of(server.entry(headers={"X": f"${{{name}}}"}), **{name: value})
    assert f"uses {name}," in status.error
    assert "never sent to a server" in status.error
    assert not server.requests


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), CREDENTIALS)
async def test_one_that_is_handed_over_is_masked(name, value):
    code = f"v = os.environ[{name!r}]; sys.exit('refused ' + v[v.index('k7Q'):][:8])"
    status = await status_of(program(code, env={name: f"${{{name}}}"}), **{name: value})
    assert "refused ***" in status.failure.stderr


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("{origin}/s/${{ACCOUNT}}/mcp", KEY),
        ("{origin}/s/id-${{ACCOUNT}}", KEY),
        ("{origin}/${{ACCOUNT}}", f"s/{KEY}/mcp"),
        ("${{ACCOUNT}}", f"{{origin}}/s/{KEY}/mcp"),
        (f"{{origin}}/s/{KEY * 3}/mcp", ""),
    ],
)
async def test_a_key_in_a_path_is_masked(nursery, caplog, written, value):
    server = await RemoteServer().start(nursery)
    server.script = lambda request: request.respond(403, f"no access to {request.path}")
    origin = server.url().removesuffix("/mcp")
    entry = server.entry(url=written.format(origin=origin))
    status = await status_of(entry, ACCOUNT=value.format(origin=origin))
    assert KEY in server.requests[0].path
    assert "no access to /" in status.error
    assert status.config["url"].startswith(origin)
    assert KEY not in f"{status.to_dict()} {status!r} {caplog.text}"


async def test_words_in_a_path_are_shown():
    url = "http://mcp.test/v1beta1/${TEAM}/a-long-name-made-of-plain-words"
    status = await status_of({"url": url, "disabled": True}, TEAM="billing")
    assert status.config["url"] == url.replace("${TEAM}", "billing")


@pytest.mark.parametrize(
    "platform",
    ["BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"],
)
def test_a_prompt_meant_for_a_platform_does_not_go_to_the_direct_api(platform):
    variable, key = f"CLAUDE_CODE_USE_{platform}", {"ANTHROPIC_API_KEY": "dummy"}
    for env in (key, {}, key | {"ANTHROPIC_BASE_URL": "http://model.test"}):
        with pytest.raises(ConfigError, match=f"client=anthropic.Async.* or set {variable}=0"):
            AnthropicModel(env=env | {variable: "1"})
    for off in ("0", "", "false"):
        assert "api.anthropic.com" in repr(AnthropicModel(env=key | {variable: off}))
    chosen = AnthropicModel(base_url="http://model.test", env=key | {variable: "true"})
    assert "model.test" in repr(chosen)
