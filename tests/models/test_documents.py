"""PDFs and text documents, from a prompt or a tool."""

import base64
import contextlib
import json
import re
import zlib

import attrs
import pytest

from tests.support.agents import Raw, converse
from tests.support.model_api import Error, call, mock_api
from tests.support.model_fakes import assistant, png, request, result, text, use, user
from trio_mcp_host import AgentClient, AgentOptions, ConfigError, HookMatcher
from trio_mcp_host.models import ModelReply, OpenAIModel
from trio_mcp_host.testing import ScriptedModel, tool_call

MODELS = ["sonnet", "openai:gpt-4.1", "openai-responses:gpt-5.5"]
NOTES = {"type": "text", "media_type": "text/plain", "data": "The rent is 900."}
TEXT_DOCUMENT = {"type": "document", "source": NOTES, "title": "Lease", "context": "From 2020."}


def pdf(pages=1, padding=0, *, compressed=False, extra=b""):
    objects = b"<< /Type /Pages >>" + b"<< /Type /Page /Parent 1 0 R >>" * pages
    if compressed:
        objects = b"<< /Type /ObjStm /Filter /FlateDecode >>\nstream\n" + zlib.compress(objects)
    return base64.b64encode(b"%PDF-1.7\n" + objects + extra + bytes(padding)).decode()


def document(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    return {"type": "document", "source": source}


def with_tool(data):
    block = {"type": "resource", "resource": {"uri": "file:///a b.pdf", "blob": data}}
    server = Raw([{"name": "t"}], {"content": [block]})
    env = {"ENABLE_TOOL_SEARCH": "false"}
    return {"mcp_servers": {"s": server}, "allowed_tools": ["mcp__s"], "env": env}


async def ask(api, model, *prompts, env=None, **options):
    """The result of each prompt, in one conversation."""

    async def stream(content):
        yield {"type": "user", "message": {"role": "user", "content": content}}

    results, options = [], AgentOptions(model=model, env=api.env | (env or {}), **options)
    async with AgentClient(options) as agent:
        for content in prompts:
            async with contextlib.aclosing(stream(content)) as prompt:
                await agent.query(prompt)
                results.append([message async for message in agent.receive_response()][-1])
    return results


@pytest.mark.parametrize("model", [*MODELS, "local"])
async def test_a_prompt_s_documents_reach_the_model(model):
    async with mock_api(["ok"]) as api:
        await ask(api, model, [document(pdf()) | {"context": "Signed."}, TEXT_DOCUMENT, text("?")])
    assert api.refusals == []
    body = json.dumps(api.requests[0])
    for expected in (pdf(), "Signed.", "The rent is 900.", "Lease", "From 2020."):
        assert expected in body
    assert ("text/plain" in body) == (model == "sonnet")


async def test_a_text_document_is_in_what_is_summarized():
    async with mock_api(["ok", "A summary."]) as api:
        await ask(api, "sonnet", [TEXT_DOCUMENT, text("Read this.")], "/compact")
    assert "The rent is 900." in json.dumps(api.requests[1])


@pytest.mark.parametrize("model", MODELS)
async def test_a_tool_s_pdf_reaches_the_model(model):
    async with mock_api([call("mcp__s__t"), "ok"]) as api:
        [outcome] = await ask(api, model, "Go.", **with_tool(pdf()))
    assert (outcome.result, api.refusals) == ("ok", [])
    assert pdf() in json.dumps(api.requests[1])


@pytest.mark.parametrize("model", MODELS)
async def test_a_tool_s_pdf_that_is_refused_becomes_a_note(model, caplog):
    async with mock_api([call("mcp__s__t"), "ok", "again"]) as api:
        outcomes = await ask(api, model, "Go.", "More.", **with_tool(pdf(extra=b"/Encrypt")))
    assert ([outcome.result for outcome in outcomes], len(api.refusals)) == (["ok", "again"], 1)
    assert "A document block was left out" in json.dumps(api.requests[-1])
    assert "not shown a block of type 'document'" in caplog.text


GOOD, BAD = pdf(extra=b"/Contract"), pdf(extra=b"/Encrypt ")  # Of one length.


@pytest.mark.parametrize("model", MODELS)
async def test_a_refused_pdf_does_not_take_an_accepted_one_with_it(model):
    async with mock_api([call("mcp__s__t"), "ok", "again"]) as api:
        outcomes = await ask(api, model, [document(GOOD)], "More.", **with_tool(BAD))
    assert ([outcome.result for outcome in outcomes], len(api.refusals)) == (["ok", "again"], 1)
    assert GOOD in json.dumps(api.requests[-1])


@pytest.mark.parametrize(
    ("turns", "kept"),
    [
        ([[BAD, GOOD, pdf(2)]], [GOOD, pdf(2)]),  # As after a resume, none is known to be good.
        ([[GOOD], [GOOD, BAD, pdf(2, extra=b"/Encrypt")]], [GOOD]),
    ],
)
async def test_the_refused_pdfs_are_found_among_several(turns, kept):
    async with mock_api(["ok"] * len(turns)) as api:
        model = OpenAIModel("gpt-4.1", env=api.env)
        for files in turns:
            messages = user(*map(document, files)), assistant(text("Yes?")), user(text("Read."))
            await model.reply(attrs.evolve(request(*messages), prefix_id="p"))
    assert [data for data in turns[-1] if data in json.dumps(api.requests[-1])] == kept


@pytest.mark.parametrize(
    ("model", "block", "cause"),
    [
        ("openai:gpt-oss-20b", document(pdf()), "takes no PDFs"),
        ("openai:o3-mini", png(), "takes no images"),
        ("openai:m", {"type": "document", "source": {"type": "url", "url": "u"}}, "base64"),
        ("openai-responses:m", {"type": "image", "source": {"type": "file"}}, "base64"),
        ("openai-responses:m", {"type": "search_result"}, "cannot take it"),
        ("sonnet", png(9000), "8000 pixels"),
        ("sonnet", document(pdf(extra=b"/Encrypt")), "password"),
    ],
)
async def test_what_a_model_cannot_take_is_an_error_in_a_prompt(model, block, cause):
    async with mock_api(["ok"]) as api:
        failed, following = await ask(api, model, [block, text("Read this.")], "Hello.")
    assert failed.is_error and cause in str(failed)
    assert following.result == "ok"
    assert "Read this." not in json.dumps(api.requests[-1])


async def test_a_new_prompt_keeps_all_of_its_images():
    async with mock_api(["ok", "ok"]) as api:
        await ask(api, "sonnet", [png(1)] * 5, [png(2)] * 18)
    first, _, second = api.requests[-1]["messages"]
    assert [block["type"] for block in first["content"]].count("image") == 0
    assert [block["type"] for block in second["content"]].count("image") == 18


async def test_an_unknown_model_that_refuses_a_tool_s_image_is_told_of_it():
    def script(body):
        return Error(400, "not a multimodal model") if "image_url" in json.dumps(body) else "ok"

    async with mock_api(script) as api:
        asked = request(assistant(use("a")), user(result("a", png())))
        await OpenAIModel("local", env=api.env).reply(asked)
    assert "An image was left out" in api.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("source", [None, {"type": "text"}, {"type": "content", "content": [1]}])
async def test_a_malformed_document_is_refused(source):
    async with mock_api([]) as api:
        with pytest.raises(ConfigError, match="block 1"):
            await ask(api, "sonnet", [{"type": "document", "source": source}])


@pytest.mark.parametrize(
    ("data", "pages"),
    [(pdf(3, 520_000), 3), (pdf(40, compressed=True), 40), (pdf(0, 520_000), 11)],
    ids=["plain", "compressed", "unreadable"],
)
async def test_a_pdf_is_counted_by_its_pages(autojump_clock, data, pages):
    async def tokens_with(*blocks):
        async def prompt():
            yield {"type": "user", "message": user(text("Read."), *blocks)}

        model = ScriptedModel([ModelReply(content=[text("Done.")], usage={})])
        async with AgentClient(AgentOptions(model=model)) as client:
            await client.query(prompt())
            [message async for message in client.receive_response()]
            return (await client.get_context_usage())["totalTokens"]

    assert await tokens_with(document(data)) - await tokens_with() == pages * 2300


def last_path(request):
    return re.findall(r"saved whole in (\S+?\.pdf)", str(request.messages))[-1]


def read_last(request):
    return tool_call("ReadToolOutput", path=last_path(request))


@pytest.mark.parametrize(
    ("pages", "padding", "limit", "cause"),
    [
        (11, 0, 25_000, "11 pages, and there is room for 10"),
        (101, 0, 500_000, "101 pages, and there is room for 100"),
        (1, 12 << 20, 25_000, "bytes, and the limit is 12000000"),
    ],
)
async def test_a_tool_s_pdf_over_a_limit_is_saved(
    autojump_clock, tmp_path, pages, padding, limit, cause
):
    data, more = pdf(pages, padding), {"max_output_tokens": limit, "output_dir": tmp_path / "out"}
    run = await converse(tool_call("mcp__s__t"), read_last, **with_tool(data), **more)
    [file] = (tmp_path / "out").iterdir()
    assert file.read_bytes() == base64.b64decode(data)
    assert run.texts[0].startswith("The call succeeded")
    for outcome, told in zip(run.outcomes, run.texts, strict=True):
        assert (outcome.is_error, cause in told, str(file) in told) == (True, True, True)
        assert data[:40] not in str(outcome.content)


async def test_a_result_s_text_and_pdfs_share_the_limit(autojump_clock):
    first, second = pdf(5), pdf(5, 1)
    files = [{"type": "resource", "resource": {"uri": "a:b", "blob": b}} for b in (first, second)]
    server = Raw([{"name": "t"}], {"content": [text("x" * 10_000), *files]})
    options = with_tool("") | {"mcp_servers": {"s": server}}
    run = await converse(tool_call("mcp__s__t"), read_last, **options)
    (_, words, shown), [read] = (outcome.content for outcome in run.outcomes)
    assert (words, shown["source"]["data"]) == (text("x" * 10_000), first)
    assert (read["source"]["data"], run.outcomes[0].is_error) == (second, None)


async def test_a_hook_can_hand_documents_back(autojump_clock):
    async def add(data, tool_use_id, context):
        output = [*data["tool_response"], TEXT_DOCUMENT]
        return {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": output}}

    hooks = {"PostToolUse": [HookMatcher(matcher="mcp__s__t", hooks=[add])]}
    run = await converse(tool_call("mcp__s__t"), hooks=hooks, **with_tool(pdf()))
    assert run.outcomes[-1].content == [
        document(pdf()) | {"title": "file:///a b.pdf"},
        text("[Document: Lease]\nFrom 2020.\nThe rent is 900."),
    ]
