"""Each user signs in to a server for themselves, through a link that only they can complete."""

import contextlib
import json
from pathlib import Path

import pytest
import trio

from tests.gateway.team import OPERATOR, link_for, new_http, submit, team, write_users
from tests.support.oauth_server import oauth_server
from trio_mcp_host import GatewayUser, UsersFile, login, logout

pytestmark = pytest.mark.slow

TOOLS = ["s__whoami", "s__admin", "s__leak"]
OWNER = Path(__file__).parents[1] / "stored" / "sign-in-owner-v1" / "owner.json"


@contextlib.asynccontextmanager
async def protected(users=None):
    users = users or write_users({"ann": {"token": "a"}, "bob": {"token": "b"}})
    async with (
        oauth_server() as server,
        team(users, {"s": {"url": server.url}}, host_options={"token_dir": "tokens"}) as t,
        new_http(follow_redirects=True) as t.anns,
        new_http(follow_redirects=True) as t.bobs,
    ):
        t.server, t.users, t.ann, t.bob = server, users, t.client("a"), t.client("b")
        yield t


async def test_a_sign_in_is_one_users():
    async with protected() as t:
        await login(t.host, "s", open_url=t.server.browser)
        assert await t.client(OPERATOR).tools() == TOOLS
        assert await t.ann.tools() == ["sign_in"]
        assert "call the tool sign_in" in await t.ann.text("s__whoami")

        link = await link_for(t.ann, "s")
        assert "Signed in to s" in (await submit(t.anns, link, "a")).text
        assert (await t.anns.get(link)).status_code == 404
        assert await t.ann.tools() == [*TOOLS, "sign_in", "sign_out"]
        assert await t.ann.text("s__whoami") == "read"
        assert await t.bob.tools() == ["sign_in"] and t.server.calls == ["whoami"]

        assert await t.ann.text("sign_out", server="s") == "Signed out."
        assert await t.ann.tools() == ["sign_in"]
        assert await t.client(OPERATOR).text("s__whoami") == "read"


async def test_signing_out_ends_the_instances_that_were_signed_in():
    async with protected() as t:
        await login(t.host, "s", open_url=t.server.browser)
        operator = t.client(OPERATOR)
        assert await operator.text("s__whoami") == "read"
        async with t.host.watch() as statuses, trio.open_nursery() as nursery:
            nursery.start_soon(logout, t.host, "s")
            async for status in statuses:
                if status.status == "pending":
                    break
            assert not t.host._fleet.server("s").instances
        assert await operator.tools() == []


async def test_a_later_user_of_the_same_name_is_not_signed_in():
    async with protected() as t:
        await submit(t.anns, await link_for(t.ann, "s"), "a")
        assert len([*await trio.Path("tokens/users").iterdir()]) == 1
        link = await link_for(t.ann, "s")
        t.users.remove("ann")
        token = t.users.add("ann")
        await t.gateway.reload_users()
        assert await t.client(token).tools() == ["sign_in"]
        assert (await t.anns.get(link)).status_code == 404
        assert not [*await trio.Path("tokens/users").iterdir()]


async def test_a_start_deletes_the_sign_ins_of_a_user_who_was_removed_by_hand():
    async def folders_after_a_start_with(users):
        async with team(users, host_options={"token_dir": "tokens"}):
            return sorted(await trio.Path("tokens/users").iterdir())

    async with protected() as t:
        await submit(t.anns, await link_for(t.ann, "s"), "a")
        [anns] = await trio.Path("tokens/users").iterdir()
        await submit(t.bobs, await link_for(t.bob, "s"), "b")
    another_gateways = UsersFile("other.json")
    another_gateways.add("cy")
    both = await folders_after_a_start_with(another_gateways)
    assert len(both) == 2 and await folders_after_a_start_with(t.users) == both
    write_users({"ann": {"token": "a"}, "bob": {"token": "of-a-later-bob"}})
    assert await folders_after_a_start_with(t.users) == [anns]
    assert await folders_after_a_start_with(write_users({})) == []


async def test_nothing_that_is_forwarded_binds_a_victim_to_its_sender():
    async with protected() as t:
        link = await link_for(t.ann, "s")
        for token in ("b", "", OPERATOR):
            assert "not yours" in (await submit(t.bobs, link, token)).text

        assert (await submit(t.bobs, link, "x" * 20_000)).status_code == 413

        # A page of the sender's has the victim's browser send the form, with the sender's token.
        senders = await submit(t.anns, link, "a", follow_redirects=False)
        forged = {"browser": t.anns.cookies["tmh-browser"], "token": "a"}
        assert (await t.bobs.post(link, data=forged)).status_code == 403
        neighbour = {"origin": "http://127.0.0.1:1"}
        assert (await submit(t.bobs, link, "a", headers=neighbour)).status_code == 403

        # The sender takes the first step, and forwards where it leads.
        refused = await t.bobs.get(senders.headers["location"])
        assert "began in another browser" in refused.text
        assert (await t.anns.get(refused.url)).status_code == 404  # Even with the victim's code.
        assert t.server.grant_types == [] and await t.ann.tools() == ["sign_in"]


async def test_a_client_that_can_opens_the_link_and_a_callback_knows_the_browser():
    async def identify(headers):
        is_ann = headers.get("authorization") == "Bearer a" or "me=ann" in headers.get("cookie", "")
        return GatewayUser("ann") if is_ann else None

    async with protected(identify) as t:
        t.ann.capabilities = {"elicitation": {"url": {}}}
        call = {"name": "sign_in", "arguments": {"server": "s"}}
        asked = (await t.ann.post("tools/call", **call)).json()["result"]
        ((key, question),) = asked["inputRequests"].items()
        t.anns.cookies.set("me", "ann")
        await submit(t.anns, question["params"]["url"])
        call |= {
            "requestState": asked["requestState"],
            "inputResponses": {key: {"action": "accept"}},
        }
        assert "Signed in to s." in (await t.ann.post("tools/call", **call)).text


async def test_a_server_that_refuses_only_calls_is_offered_for_a_sign_in():
    async def lists_for_anybody(request):
        if b"tools/call" not in request.body:
            request.headers.setdefault("authorization", f"Bearer {t.server.token()}")

    async with protected() as t:
        t.server.routes["/mcp"] = lists_for_anybody
        assert await t.ann.tools() == TOOLS
        assert "call the tool sign_in" in await t.ann.text("s__whoami")
        assert await t.ann.tools() == [*TOOLS, "sign_in"]


async def test_a_user_who_was_just_removed_cannot_finish_a_sign_in():
    async with protected() as t:
        away = await submit(t.anns, await link_for(t.ann, "s"), "a", follow_redirects=False)
        back = await t.anns.get(away.headers["location"], follow_redirects=False)
        write_users({})
        assert (await t.anns.get(back.headers["location"])).status_code in (403, 404)
        assert t.server.grant_types == []


@pytest.mark.parametrize(
    ("subject", "version", "is_kept"), [("u1", 1, True), ("u2", 1, False), ("u2", 2, True)]
)
async def test_an_owner_of_format_1_is_read_and_a_later_format_is_left(subject, version, is_kept):
    provider = {"issuer": "https://id.example.com"}
    users = write_users({"ann": {"subject": subject}}, identityProvider=provider)
    # The hash of ann's key, when her subject is u1. It is part of the format.
    folder = trio.Path(
        "tokens/users/13cdf0a2259bf663ef5d803b35f52675b0d9d0bd86ff41f68e124e72e9de1096"
    )
    await folder.mkdir(parents=True)
    owner = json.loads(OWNER.read_text())
    assert owner["version"] == 1
    owner |= {"version": version, "file": str(await trio.Path(users.path).resolve())}
    await (folder / "owner.json").write_text(json.dumps(owner))
    async with team(users, host_options={"token_dir": "tokens"}):
        assert await folder.exists() == is_kept
