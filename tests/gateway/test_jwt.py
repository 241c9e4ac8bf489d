"""Users who bring a JWT. `test_identity_provider.py` has a real provider."""

import contextlib
import time
import types

import jwt
import pytest
import trio
import trio.testing
from cryptography.hazmat.primitives.asymmetric import ec

from tests.gateway.team import team, web_server, write_users

KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}
PUBLIC = "https://mcp.example.com/mcp"
METADATA = "/.well-known/oauth-protected-resource/mcp"


@contextlib.asynccontextmanager
async def with_provider(**settings):
    state = types.SimpleNamespace(keys=["old"], fetches=0, on_fetch=None)

    async def answer(path, headers, body):
        if path == "/.well-known/openid-configuration":
            return 200, {"issuer": issuer, "jwks_uri": f"{issuer}/keys"}
        state.fetches += 1
        if state.on_fetch:
            await state.on_fetch()
        as_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        return 200, {"keys": [as_jwk(KEYS[k].public_key(), True) | {"kid": k} for k in state.keys]}

    def token(key="old", kid=None, algorithm="ES256", **changes):
        claims = {"iss": issuer, "aud": PUBLIC, "sub": "u1", "exp": time.time() + 600}
        claims |= {"scope": "mcp"} | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, KEYS.get(key, key), algorithm, {"kid": kid or str(key)})

    async with web_server(answer) as issuer:
        settings = {"issuer": issuer, "scopes": ["mcp"]} | settings
        users = write_users({"ann": {"subject": "u1"}}, identityProvider=settings)
        async with team(users, public_url=PUBLIC, groups={"g": []}) as t:
            t.issuer, t.provider, t.token = issuer, state, token
            yield t


async def test_only_a_good_token_is_taken():
    async with with_provider() as t:
        assert await t.client(t.token()).status() == await t.client(t.token(), "g").status() == 200
        assert await t.client(t.token(aud=f"{PUBLIC}/g"), "g").status() == 200
        assert await t.client(t.token(sub="ann")).status() == 403
        for bad in (
            t.token(aud=f"{PUBLIC}/g"),
            t.token(aud="https://other.example.com/mcp"),
            t.token(aud=None),
            t.token(iss=t.issuer[:-1]),
            t.token(exp=time.time() - 60),
            t.token(exp=None),
            t.token(exp=10**400),
            t.token(nbf=time.time() + 600),
            t.token(sub=None),
            t.token("new", kid="old"),
            t.token("s" * 32, kid="old", algorithm="HS256"),
            t.token(None, kid="old", algorithm="none"),
            "a.b.c",
        ):
            response = await t.client(bad).post("tools/list")
            assert response.status_code == 401, bad
            assert 'error="invalid_token"' in response.headers["www-authenticate"]


async def test_a_token_needs_every_scope_that_the_file_lists():
    async with with_provider(scopes=["mcp", "api://app/use", "email"]) as t:
        for claims in (
            {"scope": "other api://app/use mcp"},
            {"scope": None, "scp": ["mcp", "api://app/use"]},
            {"scope": None, "scp": "mcp use"},
        ):
            assert await t.client(t.token(**claims)).status() == 200
        for scope in (None, "mcp", "mcp use", "mcp2 api://app/use", 7, {"mcp": 1}):
            response = await t.client(t.token(scope=scope)).post("tools/list")
            assert response.status_code == 403
            assert response.headers["www-authenticate"] == (
                'Bearer error="insufficient_scope", '
                f'resource_metadata="https://mcp.example.com{METADATA}", '
                'scope="mcp api://app/use email"'
            )


async def test_others_come_in_by_a_verified_email():
    async with with_provider(claim="email", others={}, audience="api") as t:
        claims = {"email": "someone@example.com", "aud": "api"}
        assert await t.client(t.token(**claims)).status() == 401
        assert await t.client(t.token(**claims, email_verified=True)).status() == 200


async def test_a_client_learns_where_to_sign_in():
    async with with_provider() as t:
        for path in ("", "/g"):
            refusal = await t.http.post(t.url + path, json={})
            address = f"https://mcp.example.com{METADATA}{path}"
            challenge = f'Bearer resource_metadata="{address}", scope="mcp"'
            assert refusal.headers["www-authenticate"] == challenge
            assert (await t.http.get(f"{t.url[:-4]}{METADATA}{path}")).json() == {
                "resource": PUBLIC + path,
                "authorization_servers": [t.issuer],
                "bearer_methods_supported": ["header"],
                "scopes_supported": ["mcp"],
            }


async def pass_time(clock, seconds):
    await trio.testing.wait_all_tasks_blocked()
    clock.jump(seconds)
    await trio.testing.wait_all_tasks_blocked()  # Idle connections are closed now.


async def test_keys_rotate_and_strangers_cause_few_fetches(mock_clock):
    async with with_provider() as t:
        for _ in range(3):
            assert await t.client(t.token("new")).status() == 401
        assert t.provider.fetches == 1
        t.provider.keys = ["new"]
        await pass_time(mock_clock, 30)
        assert await t.client(t.token("new")).status() == 200
        assert await t.client(t.token("old")).status() == 401

        t.provider.keys = []  # A key that is withdrawn stops working, though no other is asked for.
        await pass_time(mock_clock, 5 * 60)
        assert await t.client(t.token("new")).status() == 401


@pytest.mark.parametrize(("minutes", "status"), [(59, 200), (60, 503)])
async def test_known_keys_outlast_a_provider_for_a_while(mock_clock, minutes, status):
    async def hang():
        mock_clock.jump(10)  # All the time that a fetch has.
        await trio.sleep_forever()

    async with with_provider() as t:
        assert await t.client(t.token()).status() == 200
        t.provider.on_fetch = hang
        await pass_time(mock_clock, minutes * 60)
        assert (await t.client(t.token()).status(), t.provider.fetches) == (status, 2)


async def test_a_stream_ends_with_its_token(mock_clock):
    async with with_provider() as t:
        client = await t.client(t.token()).initialize()
        async with client.stream() as stream:
            await pass_time(mock_clock, 600 + 30)  # Its life, and what clocks may differ by.
            await stream.aread()
        assert stream.status_code == 200


@pytest.mark.parametrize("api", ["api://app", "00001111-aaaa-2222-bbbb-3333cccc4444"])
@pytest.mark.parametrize(("name", "with_another"), [("use", 403), (".default", 200)])
async def test_entra_writes_only_the_names_of_scopes(api, name, with_another):
    async with with_provider(scopes=[f"{api}/{name}"]) as t:
        for scp, status in ("read use", 200), ("read", with_another), ("", 403), (None, 403):
            assert await t.client(t.token(scope=None, scp=scp)).status() == status
        assert await t.client(t.token(scope="use")).status() == 403
