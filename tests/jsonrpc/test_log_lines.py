"""What is only probably a reply may explain a failure, but never settles a call."""

import json

import pytest
import trio

from tests.support.processes import echo, run, scripted_host
from trio_mcp_host import CallError

WRONG = '{"content":[{"type":"text","text":"wrong"}]}'
REPLY = f'{{"jsonrpc":"2.0","id":$ID,"result":{WRONG}}}'
LOG_LINES = [
    'DEBUG node said {"jsonrpc":"2.0","id":$ID,"result":"0x1b4"}',
    '{"level":"info","id":$ID,"result":{}}',
    'WARN after {"id":"r9","error":"rate limited"}',
    '{"id":"r9","error":"rate limited"}',
    '{"id":$ID,"result":{"rows":1},"table":"t"}',
    f'{{"id":$ID,"result":{WRONG},"msg":"upstream"}}',
    '{"level":"info","id":$ID,"result":{"cut":',
    f"upstream: {REPLY}",
    f"\x1b[32mINFO\x1b[0m reply={REPLY} in 3 ms",
    f"DEBUG batch [{REPLY}, {REPLY}]",
    f'DEBUG {{"try":1}} {REPLY}',
    "DEBUG got "
    + json.dumps(json.loads(REPLY.replace("$ID", "0")), indent=2).replace(" 0,", " $ID,"),
    'ERROR got {"jsonrpc":"2.0","id":$ID,"error":{"code":-32000,"message":"reverted"}}',
]


@pytest.mark.slow
async def test_the_real_reply_wins_over_a_log_line():
    async with scripted_host() as host:
        for line in LOG_LINES:
            assert await run(host, f"write({line!r} + '\\n'); reply('real')") == "real", line


@pytest.mark.slow
async def test_output_that_lacks_its_newline_is_no_log_line():
    first = REPLY.replace("wrong", "first")
    async with scripted_host() as host:
        for before in ("Ready", "Loading... ", "50%\r", "\x1b[2K\x1b[0m ", "[ "):
            code = f"write({before + first!r} + '\\n'); reply('second')"
            assert await run(host, code) == "first", before


@pytest.mark.slow
async def test_a_log_line_explains_a_call_that_gets_no_reply(caplog):
    async with scripted_host() as host:
        with pytest.raises(CallError, match=r"exited with code 3.*taken for a log line: Result: "):
            await run(host, f"write('Result: ' + {REPLY!r} + '\\n'); os._exit(3)")
    assert "sent no reply, unless in this log line" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapped", ["'mcp> ' + json.dumps({'jsonrpc': '2.0', **f})", "json.dumps({'time': 1, **f})"]
)
async def test_a_server_that_wraps_every_reply_shows_so_in_its_handshake(wrapped):
    async with scripted_host(f"send = lambda **f: write({wrapped} + '\\n')") as host:
        assert await echo(host) == "hello"
        assert await run(host, f"write('got ' + {REPLY!r} + '\\n'); reply('real')") == "real"


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", [UnicodeEncodeError("ascii", "é", 0, 1, "no"), TypeError("mine"), OSError("mine")]
)
async def test_what_on_progress_raises_comes_out_as_it_is(error):
    async def on_progress(*progress):
        await trio.lowlevel.checkpoint()
        raise error

    code = "send(method='notifications/progress', params={'progressToken': ID, 'progress': 1})"
    async with scripted_host() as host:
        with pytest.raises(type(error)) as caught:
            await run(host, code, on_progress=on_progress)
        assert caught.value is error
        assert await echo(host) == "hello"
