"""The file of users, and the commands that edit it."""

import hashlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.gateway.team import team, write_users
from tests.support.outside import ROOT
from trio_mcp_host import ConfigError, GatewayUser, UsersFile
from trio_mcp_host._gateway.users.stored import record_owner, token_folder
from trio_mcp_host._host.shared import default_token_dir

STORED = ROOT / "tests" / "stored" / "users-v1" / "users.json"
FOLLOWER = "trio_mcp_host._gateway.users.follower"
PROVIDER = {"issuer": "https://id.example.com"}


def saved(content):
    data = content if isinstance(content, str | bytes) else json.dumps(content)
    Path("users.json").write_bytes(data.encode() if isinstance(data, str) else data)
    return UsersFile("users.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_format_1_opens_whole(encoding, newline):
    listed = saved(STORED.read_text("utf-8").replace("\n", newline).encode(encoding))._read()
    assert listed.with_token("a-dummy-token").user == GatewayUser(
        "ci", allowed_tools=["db__*"], disallowed_tools=["db__drop"], env={"DB_KEY": "é1"}
    )
    assert listed.with_token("another-dummy-token").user == GatewayUser("laptop")
    assert listed.with_subject("u1").user == GatewayUser("admin")
    assert listed.with_subject("u2") is None
    assert listed.with_subject("u3").user == GatewayUser("sub:u3", allowed_tools=["docs__*"])
    assert listed.variables == {"DB_KEY", "OLD_KEY"}
    assert (listed.provider.audience, listed.provider.client_id) == ("mcp", "gateway")
    # Stored sign-ins are found by this.
    assert listed.by_name["admin"].key == '["admin", null, "u1", "https://id.example.com"]'


def test_a_plain_map_of_names_will_do_and_a_hash_is_no_token():
    digest = "sha256:" + hashlib.sha256(b"t").hexdigest()
    listed = saved({"users": {"token": digest.upper()}, "version": {"token": "v"}})._read()
    assert (listed.with_token("t").user.name, listed.with_token("v").user.name) == (
        "users",
        "version",
    )
    assert listed.with_token(digest) is listed.with_token("") is None


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "is empty"),
        ({"version": 2, "users": {}}, "its version is 2"),
        ({"ann": {"token": "s3cret", "denny": ["a"]}}, "Did you mean 'deny'"),
        ({"ann": {"token": "s3cret", "allow": "db__*"}}, "must be a list"),
        ({"ann": {"token": "s3cret", "allow": [""]}}, "must be a list"),
        ({"ann": {"token": "s3cret", "allow": None}}, "allow is null"),
        ({"ann": "s3cret"}, "must be an object"),
        ({"ann": {}}, 'needs a "token"'),
        ({"ann": {"subject": "u1"}}, "identityProvider"),
        ({"ann": {"token": ""}}, "not empty"),
        ({"ann": {"token": "sha256:" + hashlib.sha256().hexdigest()}}, "an empty token"),
        ({"ann": {"token": "${ANN}"}}, "nothing is expanded"),
        ({"ann": {"token": "sha256:s3cret"}}, "64 hexadecimal"),
        ({"ann": {"token": "s3cret"}, "bob": {"token": "s3cret"}}, "same token as 'ann'"),
        ('{"ann": {"token": "s3cret"}, "ann": {"token": "b"}}', "'ann' twice"),
        ({"ann": {"token": "s3cret", "env": {"PATH": "x"}}}, "another name"),
        ({"operator": {"token": "s3cret"}}, "the gateway's own token"),
        ({"sub:u3": {"token": "s3cret"}}, "a name has"),
        ({"identityProvider": {"issuer": "http://id.example.com"}}, "https://"),
        ({"identityProvider": PROVIDER | {"others": True}}, "others must be an object"),
    ],
)
def test_a_mistake_is_named(content, why):
    with pytest.raises(ConfigError, match=r"users\.json") as caught:
        saved(content).names()
    assert why in str(caught.value) and "s3cret" not in str(caught.value)


def test_edits_keep_the_rest():
    users = saved('{"ann": {"token": "a", "//": "a note", "env": {"V": 1.10}}}')
    token = users.add("bob", allowed_tools=["db__*"])
    assert users._read().with_token(token).user == GatewayUser("bob", allowed_tools=["db__*"])
    assert users._read().with_token("a").user.env == {"V": "1.10"}
    assert token not in (text := users.path.read_text()) and "a note" in text
    for edit, name, why in [
        (users.add, "ann", "has a user"),
        (users.remove, "anne", "mean 'ann'"),
        (users.add, "_commenter", "as a comment"),
    ]:
        with pytest.raises(ConfigError, match=why):
            edit(name)
    assert users.path.read_text() == text and [*Path().iterdir()] == [Path("users.json")]
    with pytest.raises(ConfigError, match="comments"):
        saved('{"ann": {"token": "a"}} // a note').add("bob")


def test_a_removed_user_does_not_become_one_of_the_others():
    provider = PROVIDER | {"others": {}}
    users = saved({"users": {"ann": {"subject": "u1"}}, "identityProvider": provider})
    users.remove("ann")
    assert users._read().with_subject("u1") is None and users._read().with_subject("u2")


def test_a_removal_deletes_sign_ins_while_no_gateway_runs():
    users = saved({"ann": {"token": "a", "disabled": True}, "bob": {"token": "b"}})
    folders = [token_folder(default_token_dir(), key) for key in users._read().keys.values()]
    for folder in folders:
        folder.mkdir(parents=True)
    users.remove("ann")
    assert [folder.exists() for folder in folders] == [False, True]


@pytest.mark.slow
def test_the_commands(monkeypatch):
    def run(*words):
        command = [sys.executable, "-m", "trio_mcp_host", "users", *words]
        return subprocess.run(command, capture_output=True, text=True)

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    token = run("add", "ann", "--deny", "db__drop").stdout.strip()
    user = UsersFile("users.json")._read().with_token(token).user
    assert user == GatewayUser("ann", disallowed_tools=["db__drop"])
    assert sys.platform == "win32" or Path("users.json").stat().st_mode & 0o777 == 0o600
    assert run("list").stdout == "ann\n"


async def test_one_of_the_others_who_is_kept_out_loses_their_sign_ins():
    provider = {"identityProvider": {"issuer": "https://id.example.com", "others": {}}}
    users = write_users({}, **provider)
    folders = [token_folder(Path("tokens"), users._read().with_subject(s).key) for s in "ab"]
    for folder in folders:
        folder.mkdir(parents=True)
    async with team(users, host_options={"token_dir": "tokens"}) as t:
        write_users({"ann": {"subject": "a", "disabled": True}}, **provider)
        await t.gateway.reload_users()
        assert [folder.exists() for folder in folders] == [False, True]


@pytest.mark.parametrize("is_local", [True, False])
async def test_the_first_request_after_an_edit_is_judged_by_it(monkeypatch, is_local):
    monkeypatch.setattr(f"{FOLLOWER}._is_local", lambda path: is_local)
    monkeypatch.setattr(f"{FOLLOWER}.RELOAD_WAIT", 60)
    users = write_users({"bob": {"token": "b"}})
    async with team(users) as t:
        for _ in range(5):
            ann = t.client(users.add("ann"))
            assert await ann.status() == 200
            users.remove("ann")
            assert await ann.status() == 401
        users.path.write_text("{}")
        assert await t.client("b").status() == 401


async def test_requests_go_on_while_the_disk_of_the_users_file_hangs(monkeypatch):
    monkeypatch.setattr(f"{FOLLOWER}._is_local", lambda path: False)
    monkeypatch.setattr(f"{FOLLOWER}.RELOAD_WAIT", 0.01)
    is_back = threading.Event()
    async with team(write_users({"ann": {"token": "a"}})) as t:
        monkeypatch.setattr(f"{FOLLOWER}._version_of", lambda path: is_back.wait(60))
        try:
            assert [await t.client(token).status() for token in "aab"] == [200, 200, 401]
        finally:
            is_back.set()


async def test_the_others_lose_their_sign_ins_when_the_file_stops_letting_them_in():
    provider = {"issuer": "https://id.example.com"}
    users = write_users({}, identityProvider=provider | {"others": {}})
    someone = users._read().with_subject("a")
    record_owner(Path("tokens"), users.path, someone)
    async with team(users, host_options={"token_dir": "tokens"}) as t:
        assert token_folder(Path("tokens"), someone.key).exists()
        write_users({}, identityProvider=provider)
        await t.gateway.reload_users()
        assert not token_folder(Path("tokens"), someone.key).exists()


async def test_a_removal_holds_though_the_first_read_of_it_failed(monkeypatch, caplog):
    def out_of_descriptors(self):
        raise ConfigError("Cannot read users.json: Too many open files.")

    monkeypatch.setattr(f"{FOLLOWER}.RETRY_INTERVAL", 0)
    async with team(write_users({"ann": {"token": "a"}})) as t:
        assert await t.client("a").status() == 200
        with monkeypatch.context() as failing:
            failing.setattr("trio_mcp_host.UsersFile._read", out_of_descriptors)
            write_users({})
            assert await t.client("a").status() == await t.client("a").status() == 200
        assert await t.client("a").status() == 401
    assert caplog.text.count("the users stay as they were") == 1
