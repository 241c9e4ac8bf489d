"""Servers that bend the protocol. What has one meaning is taken; the rest costs one call."""

import json

import hypothesis
import pytest
import trio
from hypothesis import strategies as st

from tests.support.processes import PATIENCE, Heard, abandon, echo, run, scripted_host, text_of
from trio_mcp_host import CallError, CallTimeoutError, HostOptions, open_host
from trio_mcp_host._transports.in_process import LocalServer

OK = '{"content":[{"type":"text","text":"ok"}]}'
REPLY = f'{{"jsonrpc":"2.0","id":$ID,"result":{OK}}}'
NOTICE = '{"jsonrpc":"2.0","method":"notifications/message","params":{}}'


def pretty(indent):
    return json.dumps(json.loads(REPLY.replace("$ID", "0")), indent=indent).replace(" 0,", " $ID,")


def with_result(result):
    return f'{{"jsonrpc":"2.0","id":$ID,"result":{result}}}\n'


def with_text(text):
    return REPLY.replace("ok", text) + "\n"


def nested(depth):
    return "[" * depth + "]" * depth


async def answer_with(host, output):
    return await run(host, f"write({output!r})")


ACCEPTED = {
    "CRLF and blank lines": f"\r\n\n{REPLY}\r\n",
    "a byte-order mark": f"\ufeff{REPLY}\n",
    "no newline at the end": REPLY,
    "Content-Length framing": f"Content-Length: 77\r\n\r\n{REPLY}",
    "pretty-printed": pretty(2) + "\n",
    "pretty-printed with tabs and CRLF": pretty("\t").replace("\n", "\r\n") + "\r\n",
    "pretty-printed with no newline": pretty(2),
    "pretty-printed inside a script's indent": "  " + pretty(2).replace("\n", "\n  ") + "\n",
    "pretty-printed after a banner": "Ready" + pretty(2) + "\n",
    "a batch": f"[{NOTICE},{REPLY}]\n",
    "a pretty-printed batch": "[\n  " + pretty(2).replace("\n", "\n  ") + "\n]\n",
    "two messages on a line": f"{NOTICE}{REPLY}\n",
    "a banner with no newline": f"Listening...{REPLY}\n",
    "a banner with braces": f'Using {{port: 80}} and {{"half": {REPLY}\n',
    "terminal escapes": f"\x1b[2K\x1b[0m{REPLY}\x1b[0m\n",
    "a JSON log line": f'{{"level":"info","id":$ID,"error":"none"}}\n{REPLY}\n',
    "a broken JSON log line": f'{{"error": oops}}\n{REPLY}\n',
    "a pretty-printed log": f'Row: {{\n  "row": [\n    {{"id":$ID,"result":1}}\n  ]\n}}\n{REPLY}\n',
    "a log that opens a brace": f"Config {{\n{REPLY}\n",
    "a log that quotes part of the reply": f"Sending {REPLY[:45]}...\n{REPLY}\n",
    "a broken notification": f"{NOTICE[:-3]}\n{REPLY}\n",
    "the reply twice": f"{REPLY}\n{with_text('again')}",
    "the id as a string": REPLY.replace("$ID", '"$ID"') + "\n",
    "the id as a float": REPLY.replace("$ID", "$ID.0") + "\n",
    "no version": f'{{"id":$ID,"result":{OK}}}\n',
    "no version, and more keys": f'{{"id":$ID,"result":{OK},"took":1}}\n',
    "a null error": REPLY[:-1] + ',"error":null}\n',
    "an empty error": REPLY[:-1] + ',"error":{"code":0,"message":""}}\n',
    "the method repeated": REPLY[:-1] + ',"method":"tools/call"}\n',
    "a ping with null for unused fields": (
        f'{{"jsonrpc":"2.0","id":$ID,"method":"ping","result":null,"error":null}}\n{REPLY}\n'
    ),
    "an unasked empty reply": f'{{"jsonrpc":"2.0","id":null,"result":{{}}}}\n{REPLY}\n',
    "a bare string": with_result('"ok"'),
    "bare blocks": with_result('[{"type":"text","text":"ok"}]'),
    "content as a string": with_result('{"content":"ok"}'),
    "content as one block": with_result('{"content":{"type":"text","text":"ok"}}'),
    "a block with no type": with_result('{"content":[{"text":"ok"}]}'),
    "bad annotations": with_result('{"content":[{"type":"text","text":"ok","annotations":5}]}'),
    "null for what is optional": with_result(
        OK[:-1] + ',"isError":null,"_meta":null,"structuredContent":null}'
    ),
    "the first draft's toolResult": with_result('{"toolResult":"ok"}'),
}
MENDED = {
    "a null result": (with_result("null"), ""),
    "PHP's empty object": (with_result("[]"), ""),
    "a bare value": (with_result('{"rows":[1]}'), '{"rows": [1]}'),
    "a bare list": (with_result("[1,2]"), "[1, 2]"),
    "text that is not a string": (with_result('{"content":[{"type":"text","text":7}]}'), "7"),
    "NaN and infinities": (with_result("[NaN,-Infinity,1e999,1.5]"), "[null, null, null, 1.5]"),
    "a raw tab": (with_text("a\tb"), "a\tb"),
    "invalid UTF-8": (with_text("caf\udce9"), "caf\ufffd"),
    "a lone surrogate": (with_text(r"\ud83d\ude00 \ud83d"), "😀 \ufffd"),
    "line separators": (with_text("a\u2028b\x85c"), "a\u2028b\x85c"),
}


@pytest.mark.parametrize("case", [*ACCEPTED, *MENDED])
async def test_a_reply_is_understood_despite(case):
    output, expected = MENDED.get(case) or (ACCEPTED[case], "ok")
    async with scripted_host() as host:
        for _ in range(2):
            assert await answer_with(host, output) == expected
        assert await echo(host) == "hello"


ITS_OWN_CALL = {
    "cut short": (REPLY[:-5] + "\n", "not valid JSON"),
    "a raw newline": (with_text("a\nb"), "not valid JSON"),
    "unescaped quotes, id last": ('{"result":{"a":"b"c"},"jsonrpc":"2.0","id":$ID}\n', "not valid"),
    "id after the result": ('{"jsonrpc":"2.0","result":{"a":oops},"id":$ID}\n', "not valid"),
    "a broken error": ('{"id":$ID,"error":{"code":oops}}\n', "not valid JSON"),
    "pretty-printed and interrupted": (pretty(2)[:50] + "\nlog line\n", "not valid JSON"),
    "pretty-printed with no indent": (pretty(0) + "\n", "not valid JSON"),
    "5,000 digits": (with_result("9" * 5000), "not valid JSON"),
    "nested 200 deep": (with_result(nested(200)), "limit of 128 levels"),
    "nested 50,000 deep": (with_result(nested(50_000)), "limit of 128 levels"),
    "neither result nor error": ('{"jsonrpc":"2.0","id":$ID}\n', "neither a result nor an error"),
    "an error as a string": ('{"jsonrpc":"2.0","id":$ID,"error":"no rows"}\n', "no rows"),
    "an odd error": ('{"jsonrpc":"2.0","id":$ID,"error":{"code":[],"message":[1]}}\n', r"\[1\]"),
    "a question that asks nothing sensible": (
        with_result('{"resultType":"input_required","inputRequests":5}'),
        "not valid",
    ),
}
ANYONES = {
    "broken, with no id": ('{"jsonrpc":"2.0","result":{"a\n', "not valid JSON"),
    "cut short by the next": (f"{REPLY[:50]}{NOTICE}\n", "not valid JSON"),
    "an error with a null id": ('{"jsonrpc":"2.0","id":null,"error":{"message":"bad"}}\n', "bad"),
    "an error with the id 0": ('{"jsonrpc":"2.0","id":0,"error":{"message":"bad"}}\n', "bad"),
    "an id that we never sent": (REPLY.replace("$ID", "9" * 30) + "\n", "no id that we know"),
    "an object as the id": (REPLY.replace("$ID", "{}") + "\n", "no id that we know"),
    "behind 2,000 notifications": (NOTICE * 2000 + REPLY + "\n", "limit of 1024 to a line"),
}


@pytest.mark.parametrize("case", [*ITS_OWN_CALL, *ANYONES])
async def test_a_bad_reply_fails_its_call_and_others_only_if_it_could_be_theirs(case):
    output, cause = ITS_OWN_CALL.get(case) or ANYONES[case]
    outcomes = []

    async def bystander():
        try:
            outcomes.append(await run(host, "held = ID; say('held')"))
        except CallError:
            outcomes.append("failed")

    async with scripted_host(stderr=(heard := Heard())) as host, trio.open_nursery() as nursery:
        nursery.start_soon(bystander)
        await heard.wait("held")
        with pytest.raises(CallError, match=cause):
            await answer_with(host, output)
        assert await run(host, "send(id=held, result=text('spared')); reply('on')") == "on"
    assert outcomes == ["spared" if case in ITS_OWN_CALL else "failed"]


@pytest.mark.parametrize("prefix", ["", "Received: "])
async def test_our_own_request_comes_back(prefix):
    code = f"write({prefix!r} + json.dumps(message) + '\\n'); send(id='p', method='ping')"
    async with scripted_host() as host:
        # The ping's answer is the next thing it reads: we did not answer our own request.
        assert await run(host, f"{code}; reply(receive()['id'])") == "p"


@pytest.mark.parametrize(
    "answer",
    [
        "id=None, result={}",
        "result=None",
        "",
        "id=None, error={'code': -32601, 'message': 'Method not found'}",
        "id=0, error={'code': -32601, 'message': 'Method not found'}",
        "id='', error={'code': -32603, 'message': 'KeyError: id'}",
    ],
)
async def test_a_server_answers_notifications(answer):
    setup = [
        f"handlers['notifications/{name}'] = lambda _: (time.sleep(0.05), send({answer}))"
        for name in ("initialized", "cancelled")
    ]
    async with scripted_host(*setup) as host:
        await abandon(host, "time.sleep(0.1); reply('crosses the cancellation')")
        assert await echo(host) == "hello"


async def test_a_cancellation_does_not_hide_the_next_calls_error():
    async with scripted_host() as host:
        await abandon(host, "pass")
        with pytest.raises(CallError, match="no rows"):
            await run(host, "send(id=None, error={'code': -32603, 'message': 'no rows'})")


async def accept(server, params):
    await trio.lowlevel.checkpoint()
    return {"action": "accept"}


def elicit(schema):
    return f'"method":"elicitation/create","params":{{"message":"?","requestedSchema":{schema}}}'


REQUESTS = {
    "a string id": ('"id":"a","method":"ping"', "a", None),
    "the id 0": ('"id":0,"method":"ping"', 0, None),
    "a fraction as the id": ('"id":1.5,"method":"ping"', 1.5, None),
    "a huge id": (f'"id":{10**40},"method":"ping"', 10**40, None),
    "a lone surrogate in the id": (r'"id":"\ud83d","method":"ping"', "\ufffd", None),
    "params as a list": ('"id":1,"method":"ping","params":[]', 1, None),
    "the id of our call": ('"id":$ID,"method":"ping"', 4, None),
    "an unknown method": ('"id":1,"method":"what/ever"', 1, -32601),
    "a number as the method": ('"id":$ID,"method":5', 4, -32601),
    "a capability that we lack": ('"id":1,"method":"roots/list"', 1, -32600),
    "no params": ('"id":1,"method":"elicitation/create"', 1, -32602),
    "a schema of nonsense": ('"id":1,' + elicit('{"properties":{"a":5}}'), 1, -32602),
    "broken params": ('"id":7,"method":"roots/list","params":{oops}', 7, -32700),
    "params nested 200 deep": (f'"method":"x","params":{nested(200)},"id":"z"', "z", -32700),
}


@pytest.mark.parametrize("case", REQUESTS)
async def test_a_request_to_us_is_answered_despite(case):
    members, id, code = REQUESTS[case]
    request = f'{{"jsonrpc":"2.0",{members}}}\n'
    async with scripted_host(on_elicitation=accept) as host:
        answer = json.loads(await run(host, f"write({request!r}); reply(json.dumps(receive()))"))
    assert (answer["id"], answer.get("error", {}).get("code")) == (id, code)


async def test_a_request_after_output_with_no_newline_is_answered():
    async with scripted_host() as host:
        code = "write('...'); send(id='p', method='ping'); reply(receive()['id'])"
        assert await run(host, code) == "p"


@pytest.mark.parametrize(
    "result",
    [
        "TOOLS",
        "{'tools': [None, 5, {}, {'name': 7}, *TOOLS, *TOOLS], 'nextCursor': None, 'ttlMs': 'x'}",
        "{'tools': TOOLS, 'resultType': 'input_required'}",
        "{'tools': [{'name': 'echo'}, {'name': 'run', 'inputSchema': []}]}",
        "{'tools': [{**t, 'description': None, 'annotations': [], '_meta': 1} for t in TOOLS]}",
        "{'tools': [{'name': t['name'], 'input_schema': {'required': None}} for t in TOOLS]}",
    ],
)
async def test_a_bent_tool_list(result):
    async with scripted_host(f"handlers['tools/list'] = lambda _: reply({result})") as host:
        assert list(host.tools) == ["mcp__s__echo", "mcp__s__run"]
        assert await echo(host) == "hello"


@pytest.mark.parametrize(
    "change",
    [
        "capabilities=None, serverInfo=None",
        "capabilities=[], instructions=5",
        "capabilities={'tools': True}, serverInfo={'name': 'x', 'version': 1.0}",
        "protocolVersion='1.0', resultType='input_required'",
    ],
)
async def test_a_bent_introduction(change):
    async with scripted_host(f"INTRODUCTION.update({change})") as host:
        assert await echo(host) == "hello"


async def test_bent_resources_and_prompts():
    results = {
        "resources/list": {"resources": [{"uri": "a://b", "name": "b", "size": "big"}, {}]},
        "resources/read": {"contents": {"text": {"a": 1}}},
        "prompts/list": [{"name": "p", "arguments": 5}],
        "prompts/get": {"messages": [{"role": "system", "content": "Hi."}], "description": None},
    }
    setup = [f"handlers[{method!r}] = lambda _: reply({raw})" for method, raw in results.items()]
    async with scripted_host(*setup) as host:
        assert [resource.uri for resource in await host.list_resources("s")] == ["a://b"]
        assert await host.list_resource_templates("s") == []
        [contents] = (await host.read_resource("s", "a://b")).contents
        assert (contents.uri, contents.text) == ("a://b", '{"a": 1}')
        assert [prompt.name for prompt in await host.list_prompts("s")] == ["p"]
        [message] = (await host.get_prompt("s", "p")).messages
        assert (message.role, message.content.text) == ("user", "Hi.")


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26"])
async def test_a_server_that_names_an_old_revision_sends_a_later_ones_content(version):
    blocks = [
        {"type": "audio", "data": "AA==", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "a://b", "name": "b"},
    ]
    setup = f"INTRODUCTION['protocolVersion'] = {version!r}"
    async with scripted_host(setup) as host:
        code = f"reply({{'content': {blocks}, 'structuredContent': [1]}})"
        result = await host.call_tool("mcp__s__run", {"code": code})
        assert [block.type for block in result.content] == ["audio", "resource_link"]
        assert result.structured_content == [1]


async def test_a_subscription_that_the_server_ends_is_opened_again():
    offer = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {"listChanged": True}}}
    setup = f"""if True:
        handlers["server/discover"] = lambda _: reply({offer})
        def listen(message):
            say("listening")
            send(method="notifications/subscriptions/acknowledged")
            send(method="notifications/cancelled", params={{"requestId": ID}})
        handlers["subscriptions/listen"] = listen
    """
    async with scripted_host(setup, stderr=(heard := Heard())) as host:
        await heard.wait("listening", 2)
        assert await echo(host) == "hello"


async def test_a_block_of_unknown_type_is_described_and_the_rest_kept():
    blocks = [{"type": "video", "url": "v://1"}, {"type": "text", "text": "!"}]
    async with scripted_host() as host:
        result = await host.call_tool("mcp__s__run", {"code": f"reply({{'content': {blocks}}})"})
    assert "v://1" in text_of(result)
    assert result.content[1].text == "!"


# Any JSON at all, made of the protocol's own words so that it gets past the first check.

WORDS = st.sampled_from(
    """tools resources resourceTemplates prompts contents messages content name uri uriTemplate type
    text image audio resource resource_link data blob mimeType annotations priority _meta role icons
    inputSchema outputSchema properties required description title nextCursor ttlMs isError
    structuredContent resultType input_required inputRequests requestState method params message
    requestedSchema default capabilities serverInfo protocolVersion supportedVersions instructions
    listChanged progress progressToken total requestId level maxTokens code supported 2026-07-28
    io.modelcontextprotocol/serverInfo""".split()
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 4, -1, 1.5, 10**400, "", "é"]) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=5),
    max_leaves=12,
)
OBJECTS = st.dictionaries(WORDS, VALUES, max_size=4)
ASKED = ["initialize", "server/discover", "tools/list", "tools/call", "resources/list"]
ASKED += ["resources/templates/list", "resources/read", "prompts/list", "prompts/get"]
UNASKED = ["elicitation/create", "sampling/createMessage", "roots/list", "notifications/message"]
UNASKED += ["notifications/progress", "notifications/cancelled", "notifications/tools/list_changed"]


class Babbler(LocalServer):
    def __init__(self, new, target, fields, entry, unasked):
        self.unasked = unasked
        offers = {"capabilities": {"tools": {}, "resources": {}, "prompts": {}}}
        self.results = {
            "server/discover": {"supportedVersions": ["2026-07-28"] * new, **offers},
            "initialize": {"protocolVersion": "2025-11-25", **offers},
            "tools/list": {"tools": [{"name": "t"}]},
        }
        lists = ("tools", "content", "resources", "contents", "prompts", "messages")
        entries = {key: [{"name": "t", "uri": "a://b", **entry}] for key in lists}
        self.results[target] = entries | self.results.get(target, {}) | fields

    async def _serve(self, incoming, send):
        async for message in incoming:
            if "id" in message and "method" in message:
                if message["method"] == "tools/call":
                    for other in self.unasked:
                        send(other)
                send({"id": message["id"], "result": self.results.get(message["method"], {})})


@hypothesis.given(
    st.builds(
        Babbler,
        st.booleans(),
        st.sampled_from(ASKED),
        OBJECTS,
        OBJECTS,
        st.lists(
            st.fixed_dictionaries(
                {"method": st.sampled_from(UNASKED), "params": OBJECTS}, optional={"id": VALUES}
            ),
            max_size=3,
        ),
    )
)
def test_whatever_a_server_says_only_a_call_error_comes_out(server):
    async def ignore(*arguments):
        await trio.lowlevel.checkpoint()

    async def main():
        options = HostOptions(
            mcp_servers={"s": {"type": "sdk", "name": "s", "instance": server}},
            tool_timeout=PATIENCE,
            roots=["."],
            on_elicitation=accept,
            on_log=lambda *arguments: None,
        )
        async with open_host(options) as host:
            assert host.servers["s"].status in ("connected", "failed")
            uses = [
                lambda name=name: host.call_tool(name, on_progress=ignore) for name in host.tools
            ]
            uses += [
                lambda: host.list_resources("s"),
                lambda: host.list_resource_templates("s"),
                lambda: host.read_resource("s", "a://b"),
                lambda: host.list_prompts("s"),
                lambda: host.get_prompt("s", "p"),
            ]
            for use in uses:
                try:
                    await use()
                except CallError as error:
                    assert not isinstance(error, CallTimeoutError)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
