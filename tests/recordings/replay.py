"""Read other projects' recorded streams with our clients, and compare with a second reading.

    python tests/recordings/replay.py PYDANTIC_AI_CHECKOUT VERCEL_AI_CHECKOUT

Needs the test extra, pyyaml and brotli. Each stream is read directly and through an official
client. The second reading is the `anthropic` package's, the response in a Responses stream's last
event, or the sum of a Chat Completions stream's deltas. Nothing is sent anywhere.
"""

import argparse
import collections
import json
from pathlib import Path
from unittest import mock

import anthropic
import attrs
import httpx2
import openai
import trio
from corpus import from_pydantic_ai, from_vercel_ai

from trio_mcp_host import ModelError
from trio_mcp_host.models import AnthropicModel, ModelRequest, OpenAIModel, OpenAIResponsesModel

MODELS = {"Messages": AnthropicModel, "Chat": OpenAIModel, "Responses": OpenAIResponsesModel}
REQUEST = ModelRequest(system="", messages=[{"role": "user", "content": "Go."}])


@attrs.frozen
class Reading:
    text: str
    thinking: str
    calls: list
    stop_reason: str
    tokens: tuple  # The prompt's, those of them that were cached, and the reply's.
    kept: list  # What has to go back with each block or item.


class Body(httpx2.AsyncByteStream):
    def __init__(self, recording):
        self._data = recording.text.encode()

    async def __aiter__(self):
        for start in range(0, len(self._data), 4093):
            yield self._data[start : start + 4093]


def transport(recording):
    headers = {"content-type": "text/event-stream"}
    return httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, stream=Body(recording))
    )


def official_client(recording):
    make = anthropic.AsyncAnthropic if recording.api == "Messages" else openai.AsyncOpenAI
    return make(api_key="dummy", http_client=httpx2.AsyncClient(transport=transport(recording)))


def of_message(api, content, stop_reason, usage):
    cached = usage.get("cache_read_input_tokens") or 0
    prompt = usage["input_tokens"] + cached + (usage.get("cache_creation_input_tokens") or 0)
    kept = []
    if api == "Messages":
        kept = [[b.get(key) for key in ("type", "signature", "data", "input")] for b in content]
    elif api == "Responses":
        kept = [kept_of_item(block["openai"]["item"]) for block in content]
    return Reading(
        "".join(block.get("text", "") for block in content),
        "".join(block.get("thinking", "") for block in content),
        [(b["id"], b["name"], b["input"]) for b in content if b["type"] == "tool_use"],
        stop_reason,
        (prompt, cached, usage["output_tokens"]),
        kept,
    )


def kept_of_item(item):
    # The encrypted content differs between an item's own event and the last one.
    return (
        item["type"],
        bool(item.get("encrypted_content")),
        item.get("phase"),
        item.get("namespace"),
    )


async def ours(recording, **options):
    with mock.patch("trio_mcp_host._net.pool.Pool", return_value=transport(recording)):
        model = MODELS[recording.api]("m", env={}, max_retries=0, **options)
        try:
            reply = await model.reply(REQUEST)
        except ModelError:
            return "an error"
    return of_message(recording.api, reply.content, reply.stop_reason, reply.usage)


async def second_reading(recording):
    if recording.api == "Responses":
        return of_response(recording.events[-1].get("response"))
    if recording.api == "Chat":
        return of_chunks(recording.events)
    messages = official_client(recording).beta.messages
    try:
        async with messages.stream(model="m", max_tokens=1, messages=[]) as stream:
            message = (await stream.get_final_message()).to_dict(warnings=False)
    except ValueError:
        return "an error"
    return of_message("Messages", message["content"], message["stop_reason"], message["usage"])


def of_response(response):
    if not response or response.get("error"):
        return "an error"
    items, usage = collections.defaultdict(list), response["usage"]
    for item in response["output"]:
        items[item["type"]].append(item)
    calls = [(i["call_id"], i["name"], json.loads(i["arguments"])) for i in items["function_call"]]
    thoughts = (item.get("summary") or item.get("content") or () for item in items["reasoning"])
    cached = (usage.get("input_tokens_details") or {}).get("cached_tokens", 0)
    total = usage.get("total_tokens", usage["input_tokens"] + usage["output_tokens"])
    return Reading(
        "".join(part["text"] for item in items["message"] for part in item["content"]),
        "".join("\n\n".join(part["text"] for part in parts) for parts in thoughts),
        calls,
        stop_reason_of(response["status"] == "incomplete", calls),
        (usage["input_tokens"], cached, total - usage["input_tokens"]),
        list(map(kept_of_item, response["output"])),
    )


def of_chunks(chunks):
    if any(chunk.get("error") for chunk in chunks):
        return "an error"
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or ()]
    text, thinking, details, pieces = "", "", "", collections.defaultdict(list)
    for delta in (choice.get("delta") or {} for choice in choices):
        content = delta.get("content") or ""
        for part in [{"text": content}] if isinstance(content, str) else content:
            text += part.get("text", "")
            thinking += "".join(inner["text"] for inner in part.get("thinking", ()))
        thinking += delta.get("reasoning_content") or delta.get("reasoning") or ""
        details += "".join(d.get("text") or "" for d in delta.get("reasoning_details") or ())
        for piece in delta.get("tool_calls") or ():
            pieces[piece.get("index", piece.get("id"))].append(piece)
    calls = []
    for first, *rest in pieces.values():
        arguments = "".join(p["function"].get("arguments") or "" for p in (first, *rest))
        calls.append((first["id"], first["function"]["name"], json.loads(arguments or "{}")))
    holders = [*choices, *(chunk.get("x_groq") or {} for chunk in chunks), *chunks]
    usage = next((holder["usage"] for holder in reversed(holders) if holder.get("usage")), {})
    prompt = usage.get("prompt_tokens", 0)
    cached = (usage.get("prompt_tokens_details") or usage).get("cached_tokens") or 0
    total = usage.get("total_tokens", prompt + usage.get("completion_tokens", 0))
    stop_reason = stop_reason_of(any(c.get("finish_reason") == "length" for c in choices), calls)
    return Reading(
        text, thinking or details, calls, stop_reason, (prompt, cached, total - prompt), []
    )


def stop_reason_of(cut_off, calls):
    return "max_tokens" if cut_off else "tool_use" if calls else "end_turn"


async def main(recordings):
    read, same = collections.Counter(), collections.Counter()
    for recording in recordings:
        expected = await second_reading(recording)
        direct = await ours(recording, api_key="dummy")
        official = await ours(recording, client=official_client(recording))
        read[recording.api, recording.source] += 1
        if expected == direct == official:
            same[recording.api, recording.source] += 1
        else:
            print(f"{recording.name}\n  expected {expected!s:.300}\n  read {direct!s:.300}")
    for key in sorted(read):
        print(*key, f"{same[key]} of {read[key]}")
    print(f"{same.total()} of {read.total()} were read exactly")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pydantic_ai", type=Path)
    parser.add_argument("vercel_ai", type=Path)
    folders = parser.parse_args()
    trio.run(main, [*from_pydantic_ai(folders.pydantic_ai), *from_vercel_ai(folders.vercel_ai)])
