"""Telling whether a token is stored for a URL, without loading OAuth."""

import shutil
from pathlib import Path

import pytest

from trio_mcp_host._auth.token_index import _NORMAL_URL, may_hold_token
from trio_mcp_host._transports.http.client import http_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://fixture.localhost/mcp", True),
        ("ws://fixture.localhost/mcp#part", True),
        ("HTTP://Fixture.localhost:80/a/../mcp", True),
        ("http://fixture.localhost/other", False),
        ("https://fixture.localhost:8443/mcp?key=1", False),
    ],
)
async def test_a_stored_token_is_found_under_any_spelling_of_its_url(url, expected):
    shutil.copytree(Path(__file__).parents[1] / "stored/tokens-v1", "é ?#%41")
    assert await may_hold_token(Path("é ?#%41"), url) is expected
    assert not await may_hold_token(Path("missing"), url)


def test_a_url_that_is_taken_for_normal_is_normal():
    urls = [
        f"{scheme}://{host}{port}{path}"
        for scheme in ("http", "https")
        for host in ("a.example", "A.example", "a.example.", "127.0.0.1", "xn--bcher-kva.example")
        for port in ("", ":", ":80", ":443", ":080", ":8080", ":4430")
        for path in ("", "/", "//a", "/a/", "/a/./b", "/a/..", "/a.b/C_d-e", "/\u00e9")
    ]
    normal = list(filter(_NORMAL_URL.fullmatch, urls))
    assert normal and normal == [str(http_url(url)) for url in normal]
