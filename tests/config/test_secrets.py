import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_mcp_host._config.servers import OAuthConfig, ServerConfig
from trio_mcp_host._secrets import MAX_LEARNT, Redactor, public_config


def redactor(inherited=None, **fields):
    return Redactor(ServerConfig(name="s", **fields), inherited or {})


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": {"X-Anything": "hunter2"}},
        {"headers": {"Authorization": "Token hunter2"}},
        {"headers": {"Cookie": "a=1; session=hunter2; b=2"}},
        {"url": "https://u:hunter2@h/"},
        {"url": "https://hunter2@h/"},
        {"url": "https://h/?a=1&k=hunter%32"},
        {"oauth": OAuthConfig(client_secret="hunter2")},
        {"secrets": ("hunter2",)},
        *({"env": {name: "hunter2"}} for name in ("PGPASSWORD", "GH_PAT", "apiKey", "MYSQL_PWD")),
        {"inherited": {"GITHUB_TOKEN": "hunter2"}, "env": {"GITHUB_TOKEN": "other"}},
        {"inherited": {"DATABASE_URL": "postgres://u:hunter2@h/db"}},
        {"env": {"DB": "Server=h;Password=hunter2;Database=d"}},
        {"env": {"HEADERS": '{"Authorization": "Bearer hunter2"}'}},
        {"env": {"PRIVATE_KEY": "-----BEGIN-----\nhunter2\n-----END-----"}},
        {"args": ("--api-key", "hunter2")},
        {"args": ("--token=hunter2",)},
        {"args": ("-e", "DB_PASSWORD=hunter2")},
        {"args": ("--header", "X-Api-Key: hunter2")},
        {"args": ("mysql://u:hunter2@h/db",)},
        {"args": ("https://h/?k=hunter2",)},
        {"args": ("-c", "run --token 'hunter2'")},
    ],
    ids=str,
)
def test_a_configured_secret_is_masked(fields):
    assert redactor(**fields)("refused hunter2, twice: hunter2") == "refused ***, twice: ***"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ('{"authorization": "bearer a.b-c=="}', '{"authorization": "bearer ***"}'),
        ("Bearer xyz", "Bearer ***"),
        ("Bearer token-123", "Bearer ***"),
        ("dial redis://:p@ss@h:1/0 failed", "dial redis://:***@h:1/0 failed"),
    ],
)
def test_an_unknown_secret_is_masked_by_its_shape(text, masked):
    assert redactor()(text) == masked


def test_ordinary_text_is_left_alone():
    inherited = {
        "PATH": "/opt/auth:/usr/bin",
        "PWD": "/home/me",
        "OLDPWD": "/home",
        "SSH_AUTH_SOCK": "/run/agent",
        "USE_AUTH": "true",
        "TOKEN": "1",
        "MAX_MCP_OUTPUT_TOKENS": "25000",
        "GIT_AUTHOR_NAME": "nobody",
        "KEYBOARD": "dvorak",
    }
    redact = redactor(inherited, headers={"Accept": "application/json"}, url="http://h/?via=sse")
    text = " ".join(inherited.values()) + (
        ' application/json sse http://h:80/@a/b Bearer realm="x", needs a bearer token.'
    )
    assert redact(text) == text


@pytest.mark.parametrize(
    "setting", ["issues", "repos,issues", "list_issues", "pullRequests", "eu-west-1", "2026-01-01"]
)
def test_words_under_an_innocent_name_are_a_setting(setting):
    text = f"Use list_issues for {setting}"
    redact = redactor(headers={"X-MCP-Toolsets": setting}, url=f"http://h/?tools={setting}")
    assert (redact(text), redact.finds_credentials(text)) == (text, False)
    assert setting not in redactor(headers={"X-Api-Key": setting})(text)


@pytest.mark.parametrize(
    "key", ["kqzvhwpxmrtdbnfsgl", "aB3dE9", "xKqZvHwP", "9f8e-77a1", "4815162342"]
)
def test_anything_else_under_an_innocent_name_may_be_a_key(key):
    assert redactor(headers={"X-Tenant": key})(f"<{key}>") == "<***>"


def test_other_spellings_and_overlaps():
    assert redactor(secrets=('p/w"d',))('p%2Fw%22d p/w\\"d') == "*** ***"
    assert redactor(secrets=("abcdef", "defghi"))("<abcdefghi>") == "<***>"
    assert redactor(url="https://user:pass@h")("Basic dXNlcjpwYXNz") == "Basic ***"


def test_learnt_tokens_are_bounded_and_those_in_use_stay():
    redact = redactor(secrets=("configured",))
    for number in range(MAX_LEARNT * 2):
        redact.add("refresh")
        redact.add(f"<access {number}>")
    assert redact(f"configured refresh <access {number}> <access 0>") == "*** *** *** <access 0>"


@given(st.text(), st.text("abc123:/@=", min_size=8), st.text())
def test_a_secret_never_survives(before, secret, after):
    assert secret not in redactor(secrets=(secret,))(before + secret + after + secret)


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        (
            {"command": "x", "args": ("--pass", "a", "--key=b", "pg://u:c@h"), "env": {"A": "1"}},
            {
                "type": "stdio",
                "command": "x",
                "args": ["--pass", "***", "--key=***", "pg://u:***@h"],
                "env": {"A": "***"},
            },
        ),
        (
            {"type": "http", "url": "http://u:p@h/t0k3n?k=1", "secrets": ("t0k3n",)},
            {"type": "http", "url": "http://u:***@h/***?k=***"},
        ),
        (
            {"type": "ws", "url": "ws://h", "headers": {"A": "b"}},
            {"type": "ws", "url": "ws://h", "headers": {"A": "***"}},
        ),
        ({"type": "sdk", "instance": object()}, {"type": "sdk"}),
    ],
)
def test_public_config(fields, shown):
    server = ServerConfig(name="s", **fields)
    assert public_config(server, Redactor(server, {})) == shown
