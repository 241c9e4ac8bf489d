"""A skill's file may be larger, once it is encoded, than any other message."""

import base64
import hashlib

import pytest

from tests.support.remote_host import hosting
from tests.support.remote_server import RemoteServer, reply
from tests.support.stdio_server import entry
from trio_mcp_host import CallError, Skill

pytestmark = pytest.mark.slow

SIZE = 13 * 1024 * 1024
URI = "skill://acme/maps/atlas.bin"
FILE = {"uri": URI, "size": SIZE, "digest": f"sha256:{hashlib.sha256(bytes(SIZE)).hexdigest()}"}
SKILL = Skill(
    server="s",
    uri="skill://acme/maps/SKILL.md",
    name="maps",
    description="Maps.",
    frontmatter={},
    files={"atlas.bin": FILE},
)


class Atlas(RemoteServer):
    async def handle(self, message, outbox, session):
        if message.get("method") == "resources/read":
            contents = [{"uri": URI, "blob": base64.b64encode(bytes(SIZE)).decode()}]
            outbox.send(reply(message, {"contents": contents}))
        else:
            await super().handle(message, outbox, session)


@pytest.fixture(params=["stdio", "http", "sse", "ws"])
async def atlas(request, nursery):
    if request.param != "stdio":
        return (await Atlas().start(nursery)).entry(request.param)
    contents = f"[dict(uri={URI!r}, blob=base64.b64encode(bytes({SIZE})).decode())]"
    handler = f"handlers['resources/read'] = lambda _: reply(dict(contents={contents}))"
    return entry("import base64", handler)


async def test_a_file_of_13_mib_is_read_and_the_limit_then_holds_again(atlas):
    async with hosting(atlas) as host:
        assert len(await host.read_skill(SKILL, "atlas.bin")) == SIZE
        with pytest.raises(CallError, match="max_message_size"):
            await host.read_resource("s", URI)


async def test_a_limit_that_the_application_sets_holds_for_skills(atlas):
    async with hosting(atlas, max_message_size=16 * 1024 * 1024) as host:
        with pytest.raises(CallError, match="max_message_size"):
            await host.read_skill(SKILL, "atlas.bin")
