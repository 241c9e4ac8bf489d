"""The programs of docs/service.md, against a mock model and a loopback mail server."""

import sys

import pytest

from tests.support.manual import example
from tests.support.model_api import call, mock_api
from tests.support.remote_server import RemoteServer
from tests.support.shell import Shell
from trio_mcp_host import (
    AgentOptions,
    ConfigError,
    HostOptions,
    ResultError,
    SessionStoreError,
    SqliteSessionStore,
    list_sessions_from_store,
    open_host,
    query,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel

SEND = call("mcp__mail__note", text="I am late.")


def program(mail):
    return example("service.md").replace("https://mail.example/mcp", mail.url())


def definitions(code):
    names = {}
    exec(code.replace("trio.run(main)", ""), names)
    return names


async def test_the_program_runs_and_the_tracing_example_shows_its_spans(tmp_path, nursery):
    mail, shell = await RemoteServer().start(nursery), Shell(tmp_path)
    code = example("service.md", "Tracing and metrics") + program(mail)
    async with mock_api([SEND, "I told Bob."]) as api:
        done = await shell.execute([sys.executable, "-c", code], api.env)
    assert done.returncode == 0, done.stderr
    assert "Waiting: mcp__mail__note {'text': 'I am late.'}\n" in done.stdout
    assert "I told Bob.\n" in done.stdout
    for span in ("connect mail", "invoke_agent", "chat ", "tools/call note", "tools/list"):
        assert f'"name": "{span}' in done.stdout
    [request] = mail.seen("tools/call")
    assert request.headers["authorization"] == "Bearer alices-token"


@pytest.mark.parametrize("approved", [True, False])
async def test_only_its_user_can_answer_a_call_and_only_once(approved, nursery, monkeypatch):
    mail = await RemoteServer().start(nursery)
    service = definitions(program(mail))
    async with mock_api([SEND, "Done."]) as api:
        for name, value in api.env.items():
            monkeypatch.setenv(name, value)
        async with open_host() as host:
            await service["ask"](host, 1, "a", "Tell Bob.")
        [waiting] = await list_sessions_from_store(service["store"], service["folder_of"](1))
        answer = waiting.session_id, waiting.deferred_tool_use.id, approved
        async with open_host() as host:
            with pytest.raises(SessionStoreError):
                await service["answer"](host, 2, "b", *answer)
            assert (await service["answer"](host, 1, "a", *answer)).result == "Done."
            with pytest.raises(ResultError):
                await service["answer"](host, 1, "a", *answer)
    assert len(mail.seen("tools/call")) == approved


async def test_the_parent_does_not_see_a_childs_server(nursery, capsys):
    mail = await RemoteServer().start(nursery)
    visit = definitions(example("service.md", "Child hosts"))["visit"]
    async with open_host(HostOptions(mcp_servers={"files": FakeServer()})) as shared:
        await visit(shared, mail.url(), "a")
    assert capsys.readouterr().out == "['files', 'mail'] ['files']\n"


async def test_a_user_without_servers_gets_a_folder_from_a_child_host(tmp_path):
    store = SqliteSessionStore("conversations.sqlite3")
    options = AgentOptions(model=ScriptedModel(["Hello."]), session_store=store, cwd=tmp_path)
    async with open_host() as shared:
        with pytest.raises(ConfigError, match="cwd"):
            await anext(query(prompt="Hi.", options=options, host=shared))
        async with open_host(HostOptions(cwd=tmp_path), parent=shared) as child:
            [message async for message in query(prompt="Hi.", options=options, host=child)]
    assert len(await list_sessions_from_store(store, tmp_path)) == 1
