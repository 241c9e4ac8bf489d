"""The parsers against simple models that see all the input at once, however it is split."""

import itertools
import json
import re
import types

import trio
from hypothesis import example, given
from hypothesis import strategies as st

from trio_mcp_host._jsonrpc.failures import ErrorReply, Fault
from trio_mcp_host._jsonrpc.framing import Event, EventParser, JsonLines, Lines, Overflow
from trio_mcp_host._jsonrpc.peer import Peer
from trio_mcp_host._jsonrpc.wire import (
    EDGE,
    MAX_DEPTH,
    Quoted,
    Unreadable,
    decode,
    decode_plain,
    encode,
)

CUTS = st.lists(st.integers(0, 2000), max_size=12) | st.just(range(2000))


def soup(*pieces):
    return st.lists(st.sampled_from(pieces) | st.binary(max_size=3), max_size=40).map(b"".join)


def fed(parser, data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [item for a, b in itertools.pairwise(edges) for item in parser.feed(data[a:b])]


def settled(items):
    """Early notice of an overflow depends on where the chunks end, and nothing else may."""
    return [item for item in items if not isinstance(item, Overflow) or item.final]


TEXT = st.text(st.sampled_from('{}[]",:\\ \n\ré😀a'), max_size=6)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.just("id"), inner, max_size=3)
    ),
    max_leaves=8,
)
RESULTS = st.dictionaries(TEXT | st.sampled_from(["id", "method"]), VALUES, max_size=3)
BANNERS = st.sampled_from(["", "Ready", "\x1b[0m", "{port: 80}", '{"level":"info"}', "\ufeff"])


@st.composite
def in_any_order(draw, **members):
    return dict(draw(st.permutations([("jsonrpc", "2.0"), *members.items()])))


REPLIES = st.tuples(st.integers(1, 10**6), RESULTS).flatmap(
    lambda pair: in_any_order(id=pair[0], result=pair[1])
)
MESSAGES = REPLIES | RESULTS.flatmap(lambda params: in_any_order(method="m", params=params))


# Lines


@given(soup(b"\n", b"\r", b"a", b"long" * 40), st.integers(300, 400) | st.integers(0, 9), CUTS)
def test_lines(data, limit, cuts):
    *whole, rest = data.split(b"\n")
    found = fed(Lines(limit), data, cuts)
    kept = [None if isinstance(line, Overflow) else line for line in settled(found)]
    assert kept == [line if len(line) <= limit else None for line in whole]
    assert len(found) - len(kept) == sum(len(line) > limit for line in [*whole, rest])
    for line, item in zip(whole, settled(found), strict=True):
        if isinstance(item, Overflow):
            assert item.ends.tail == line[-EDGE:]
            assert line.startswith(item.ends.head)
            assert len(item.ends.head) >= min(limit + 1, EDGE)


@given(soup(b"\n", b"\r\n", b"{", b"{\n", b"}", b" ", b'"', b"a"), CUTS)
def test_messages_lose_nothing_and_do_not_depend_on_the_chunks(data, cuts):
    split, whole = JsonLines(1000), JsonLines(1000)
    found = fed(split, data, cuts) + split.flush()
    assert found == whole.feed(data) + whole.flush()
    assert b"".join(found).replace(b"\n", b"") == data.replace(b"\n", b"")


@given(
    st.lists(st.tuples(BANNERS, MESSAGES, st.sampled_from([None, 1, 4, "\t"])), max_size=4),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    CUTS,
)
def test_messages_come_out_as_they_went_in(items, newline, escape, cuts):
    text = "".join(
        f"{banner}\n{json.dumps(message, indent=indent, ensure_ascii=escape)}\n"
        for banner, message, indent in items
    )
    lines = fed(JsonLines(10**6), text.replace("\n", newline).encode(), cuts)
    assert [found for line in lines for found in decode(line)] == [item[1] for item in items]


# Server-sent events


def events_model(data):
    events, last_id, retry = [], None, None
    name, lines, next_id = b"", [], None
    for line in re.split(rb"\r\n|\r|\n", data)[:-1]:
        field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        value = value.removeprefix(b" ")
        if not line:
            last_id = next_id
            if b"\n".join(lines):
                events.append(Event(name or b"message", b"\n".join(lines)))
            name, lines = b"", []
        elif field == b"data":
            lines.append(value)
        elif field == b"event":
            name = value.strip()
        elif field == b"id" and b"\0" not in value:
            next_id = value.strip().decode(errors="replace") or None
        elif field == b"retry" and re.fullmatch(rb"\d{1,9}", value):
            retry = int(value) / 1000
    return events, last_id, retry


FIELDS = (b"\ndata:", b"\rdata: ", b"\nevent: ", b"\nid: ", b"\nretry: ", b"\n:", b"\ndata")


@given(soup(*FIELDS, b"\n", b"\n\n", b"\r", b"\r\n", b"12", b"x", b"\xef\xbb\xbf"), CUTS)
def test_events(data, cuts):
    parser = EventParser(10_000)
    assert (fed(parser, data, cuts), parser.last_id, parser.retry) == events_model(data)


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=3), max_size=5), CUTS)
def test_an_event_over_the_limit_costs_only_itself(sizes, cuts):
    events = [[b"x" * size for size in event] for event in sizes]
    data = b"".join(b"".join(b"data: %s\n" % line for line in e) + b"\n" for e in events)
    found = fed(EventParser(20), b": " + b"long comment" * 9 + b"\n" + data, cuts)
    small = [body for body in map(b"\n".join, events) if len(body) <= 20]
    assert [item.data for item in found if isinstance(item, Event)] == small
    assert len(settled(found)) - len(small) == len(events) - len(small)


# Decoding


@given(st.lists(st.tuples(BANNERS, MESSAGES), max_size=4))
def test_messages_are_picked_out_of_a_line(items):
    messages = [message for _, message in items]
    assert decode(b"".join(banner.encode() + encode(m) for banner, m in items)) == messages
    assert decode(json.dumps(messages).encode()) == messages


@given(
    soup(b'{"jsonrpc":', b'"id":', b"1", b"1e999", b"{", b"}", b"[", b"]", b",", b'"', b"\\ud800")
)
@example(b'log {"jsonrpc":"2.0","id":1,"result":{"a":"\\ud800","b":1e999}}')
@example(b'}{"jsonrpc":{"jsonrpc":{"jsonrpc":0}}')
def test_whatever_is_decoded_can_be_encoded_again(data):
    for found in decode(data):
        if isinstance(found, Unreadable):
            assert isinstance(found.id, int | float | str | None)
        else:
            message = found.reply if isinstance(found, Quoted) else found
            json.dumps(message, ensure_ascii=False, allow_nan=False).encode()


@given(REPLIES, st.integers(0))
def test_a_reply_that_is_cut_short_is_noticed(reply, cut):
    data = encode(reply)
    shortest = data.index(b'"result":') + len(b'"result":')
    [found] = decode(data[: shortest + cut % (len(data) - shortest)])
    assert found.could_be_reply
    if list(reply).index("id") < list(reply).index("result"):
        assert found.id == reply["id"]


@given(MESSAGES)
def test_the_ends_of_a_message_say_whose_it_was(message):
    data = encode(message)
    ends = Unreadable(data[:EDGE], data[-EDGE:])
    assert (ends.could_be_reply, ends.id) == ("result" in message, message.get("id"))


@given(st.integers(MAX_DEPTH - 3, MAX_DEPTH + 3))
def test_depth(depth):
    data = b'{"jsonrpc":"2.0","result":%s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))
    [found] = decode(data)
    assert isinstance(found, Unreadable) == (depth > MAX_DEPTH)


# Routing

CALLS = 4
LIMIT = 600
KINDS = ["result", "string id", "error", "broken", "huge", "lost id", "noise", "request", "cancel"]


def on_the_wire(kind, number, step):
    def line(**members):
        return encode({"jsonrpc": "2.0", **members}) + b"\n"

    return {
        "result": line(id=number, result={"step": step}),
        "string id": line(result={"step": step}, id=str(number)),
        "error": line(id=number, error={"code": step, "message": "no"}),
        "broken": line(id=number, result={"step": step})[:-3] + b"\n",
        "huge": line(result={"step": "x" * LIMIT}, id=number),
        "lost id": line(result={"step": step})[:-3] + b"\n",
        "noise": b"log: " + line(method="notifications/message", params={"id": number}),
        "request": line(id=number, method="ping"),
    }[kind]


def routing_model(steps):
    """Each call's outcome is the first thing that is said of it."""
    outcomes = {}
    for step, (kind, number) in enumerate(steps):
        meaning = {"result": step, "string id": step, "error": f"error {step}", "cancel": "cancel"}
        meaning |= dict.fromkeys(["broken", "huge", "lost id"], "fault")
        for call in range(1, CALLS + 1) if kind == "lost id" else [number]:
            if kind in meaning:
                outcomes.setdefault(call, meaning[kind])
    return outcomes


@given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, CALLS)), max_size=8), CUTS)
def test_each_call_gets_its_own_outcome(steps, cuts):
    # A late reply that is too large cannot be told from that of the last call left, in time.
    expected = routing_model(steps)
    steps = [
        ("noise", number)
        if kind == "huge" and number in routing_model(steps[:step])
        else (kind, number)
        for step, (kind, number) in enumerate(steps)
    ]
    sent, asked, outcomes, scopes = [], [], {}, {}
    config = types.SimpleNamespace(name="s")
    endpoint = types.SimpleNamespace(config=config, redact=str, max_message_size=LIMIT)
    wire = types.SimpleNamespace(send=lambda m, *_: sent.append(m))
    wire.holds = wire.withdraw = lambda _: False
    listener = types.SimpleNamespace(
        on_request=lambda id, *_: asked.append(id),
        on_notification=lambda *_: None,
        on_late_reply=lambda *_: None,
        on_ended=lambda *_, abandoned: None,
    )

    async def call(peer, number):
        with trio.CancelScope() as scopes[number]:
            try:
                outcomes[number] = (await peer.request("tools/call", None, {}))["step"]
            except ErrorReply as error:
                outcomes[number] = f"error {error.code}"
            except Fault:
                outcomes[number] = "fault"
        outcomes.setdefault(number, "cancel")

    async def main():
        peer, framing = Peer(endpoint, lambda *_: wire, listener), JsonLines(LIMIT)
        async with trio.open_nursery() as nursery:
            for number in range(1, CALLS + 1):
                nursery.start_soon(call, peer, number)
                await trio.testing.wait_all_tasks_blocked()
            for step, (kind, number) in enumerate(steps):
                if kind == "cancel":
                    scopes[number].cancel()
                else:
                    for line in fed(framing, on_the_wire(kind, number, step), cuts):
                        peer.receive(line)
                await trio.testing.wait_all_tasks_blocked()
            assert outcomes == expected
            told = {message["params"]["requestId"] for message in sent[CALLS:]}
            assert told == {number for number in expected if expected[number] == "cancel"}
            nursery.cancel_scope.cancel()

    trio.run(main)
    assert asked == [number for kind, number in steps if kind == "request"]


@given(
    soup(b"", b" ", b"got ", b"["),
    st.sampled_from([b'"jsonrpc":"2.0",', b' "jsonrpc" :null,', b""]),
    st.sampled_from(
        [b"{}", b"NaN", b'"\\ud83d"', b'"\\u00e9\xff"', b"oops"]
        + [b"[" * depth + b"]" * depth for depth in (MAX_DEPTH - 1, MAX_DEPTH)]
    ),
    st.sampled_from([b"", b"\r", b'{"jsonrpc":"2.0","id":2,"result":{}}']),
)
def test_the_short_cut_agrees_with_the_decoder(before, version, result, after):
    line = b'{%s"id":1,"result":%s}' % (version, result)
    for data in (line, before + line, line + after):
        if plain := decode_plain(data):
            assert decode(data) == [plain]
    assert decode_plain(line) or not (version and result == b"{}")
