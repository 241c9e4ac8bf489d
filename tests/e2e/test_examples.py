"""Each example, run as its docstring says, against loopback servers and the mock of the model."""

import csv
import io
import json
import os
import sys

import pytest
import trio

from tests.support.model_api import call, mock_api
from tests.support.postgres import postgres
from tests.support.remote_server import RemoteServer
from tests.support.shell import Shell, last_result


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def notes(tmp_path):
    folder = tmp_path / "notes"
    folder.mkdir()
    (folder / "plan.txt").write_text("Ship on Friday.")
    return folder


async def remote(nursery, *tools, token=None):
    """A loopback server whose tools say their `text` back."""

    async def check_token(request):
        if token and request.headers.get("authorization") != f"Bearer {token}":
            await request.respond(401, headers={"www-authenticate": "Bearer"})

    server = RemoteServer()
    server.tools, server.script = list(tools), check_token
    return await server.start(nursery)


async def test_quickstart_needs_nothing_and_leaves_nothing(shell):
    await trio.Path(".mcp.json").write_text("This is not the quickstart's to read.")
    done = await shell.run("quickstart.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count(" connected after ") == 2
    assert "finds mcp__db__query" in done.stdout
    assert "Harbour Cafe | 460\nHill Bakery | 80\nStation Kiosk | 45\n" in done.stdout
    left = [os.listdir(folder) for folder in (shell.temporary, shell.env["HOME"], ".")]
    assert left == [[], [], [".mcp.json"]]


async def test_quickstart_with_a_prompt(shell):
    calls = [
        call("mcp__files__list_files"),
        call("mcp__files__read_file", path="discounts.md"),
        call("mcp__files__read_file", path="../orders.db"),
        call("mcp__db__list_tables"),
        call("mcp__db__query", sql="DELETE FROM orders"),
        call("mcp__db__query", sql="VACUUM INTO 'copy.db'"),
        call("mcp__db__query", sql="SELECT count(*) AS n FROM orders"),
    ]
    done = await shell.ask(calls, "quickstart.py", "Who gets a discount?")
    files, note, outside, tables, delete, copy, count = done.results
    assert (files, count) == ("discounts.md", "n\n4")
    assert "10% off" in note
    assert "CREATE TABLE orders" in tables
    assert "there is no file" in outside
    assert "readonly database" in delete
    assert copy.startswith("ERROR")
    assert "> mcp__db__list_tables" in done.stdout


async def test_quickstart_without_a_key_says_so_in_one_line(shell):
    done = await shell.run("quickstart.py", "Hello", ANTHROPIC_BASE_URL="http://127.0.0.1:1")
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert "ANTHROPIC_API_KEY" in line
    assert os.listdir(shell.temporary) == []


async def test_remote_docs(shell, nursery):
    server = await remote(nursery, "search_docs", "submit_feedback")
    calls = [call(f"mcp__docs__{name}", text=name) for name in server.tools]
    done = await shell.ask(calls, "remote_docs.py", "How?", server.url())
    assert done.results[0] == "search_docs"
    assert server.calls == ["search_docs"]


async def test_github_issues(shell, nursery):
    server = await remote(nursery, "list_issues", token="the-right-token")
    command = ("github_issues.py", "owner/name", server.url())
    calls = [call("mcp__github__list_issues", text="Three issues")]
    done = await shell.ask(calls, *command, GITHUB_TOKEN="the-right-token")
    assert done.results == ["Three issues"]

    async with mock_api([]) as api:
        wrong = await shell.run(*command, GITHUB_TOKEN="the-wrong-token", **api.env)
        unset = await shell.run(*command, **api.env)
    assert (wrong.returncode, unset.returncode, api.requests) == (1, 1, [])
    assert wrong.stderr.splitlines()[-1].startswith("github: needs-auth")
    assert "the-wrong-token" not in wrong.stderr
    assert unset.stderr.startswith("Set GITHUB_TOKEN")


@pytest.mark.parametrize("source", ["code", "file"])
async def test_filesystem(shell, notes, source):
    shell.offer("@modelcontextprotocol/server-filesystem", "mcp-server-filesystem")
    plan = notes / "plan.txt"
    calls = [
        call("mcp__files__list_directory", path=str(notes)),
        call("mcp__files__write_file", path=str(plan), content="Ship never."),
        call("mcp__files__read_text_file", path=str(plan)),
    ]
    if source == "code":
        done = await shell.ask(calls, "filesystem.py", notes, "When?")
    else:
        done = await shell.ask(calls, "project/ask.py", "When?", FOLDER=str(notes))
    listing, write, read = done.results
    assert "plan.txt" in listing
    assert write.startswith("ERROR Permission")
    assert read == "Ship on Friday."


@pytest.fixture
def database():
    with postgres() as database:
        database.sql("CREATE TABLE plants (name text, cm int)")
        database.sql("INSERT INTO plants VALUES ('fern', 40), ('moss', 2), ('oak', 900)")
        yield database


async def test_postgres_gives_rows_and_refuses_a_write(shell, database):
    shell.offer("@bytebase/dbhub", "dbhub")
    calls = [
        call("mcp__db__search_objects", object_type="table"),
        call("mcp__db__execute_sql", sql="SELECT name FROM plants WHERE cm > 10 ORDER BY cm"),
        call("mcp__db__execute_sql", sql="DELETE FROM plants"),
    ]
    done = await shell.ask(calls, "postgres/ask.py", "Which are tall?", DATABASE_URL=database.url)
    tables, rows, write = done.results
    assert "plants" in tables
    [statement] = json.loads(rows)["data"]["statements"]
    assert statement["rows"] == [{"name": "fern"}, {"name": "oak"}]
    assert write.startswith("ERROR")
    assert "READONLY_VIOLATION" in write
    assert database.sql("SELECT count(*) FROM plants") == "3"


EXPORT = """
import csv, io

rows = []
while True:
    sql = f"SELECT * FROM readings ORDER BY id LIMIT 200 OFFSET {len(rows)}"
    result = await call_tool("mcp__db__execute_sql", {"sql": sql})
    if not (page := result["data"]["statements"][0]["rows"]):
        break
    rows += page
for site in sorted({row["site"] for row in rows}):
    file = io.StringIO()
    writer = csv.DictWriter(file, ["id", "site", "note"])
    writer.writeheader()
    writer.writerows(row for row in rows if row["site"] == site)
    await call_tool("mcp__files__write_file", {"path": f"{site}.csv", "content": file.getvalue()})
print(len(rows), "rows")
"""


async def test_an_export_moves_rows_that_the_model_never_sees(shell, database, tmp_path):
    shell.offer("@bytebase/dbhub", "dbhub")
    shell.offer("@modelcontextprotocol/server-filesystem", "mcp-server-filesystem")
    database.sql(
        "CREATE TABLE readings AS SELECT n AS id, chr(97 + n % 2) AS site, "
        """E'dew, "' || chr(233) || E'"\\n' || n AS note FROM generate_series(1, 5000) n"""
    )
    (folder := tmp_path / "out").mkdir()
    move = "await call_tool('mcp__files__move_file', {'source': 'a.csv', 'destination': 'c.csv'})"
    calls = [call("RunCode", code=EXPORT), call("RunCode", code=move)]
    task = "Save the readings, one CSV file for each site."
    done = await shell.ask(calls, "postgres/export.py", folder, task, DATABASE_URL=database.url)
    assert done.results[0] == "5000 rows\n"
    assert "PermissionError" in done.results[1]
    assert "dew" not in json.dumps(done.requests)
    assert "26 x mcp__db__execute_sql" in done.stdout
    for site, first in (("a", 2), ("b", 1)):
        text = (folder / f"{site}.csv").read_bytes().decode()
        rows = [[str(n), site, f'dew, "é"\n{n}'] for n in range(first, 5001, 2)]
        assert list(csv.reader(io.StringIO(text))) == [["id", "site", "note"], *rows]


async def test_postgres_without_a_url_names_the_variable(shell):
    shell.offer("@bytebase/dbhub", "dbhub")
    async with mock_api([]) as api:
        done = await shell.run("postgres/ask.py", "Which are tall?", **api.env)
    assert (done.returncode, api.requests) == (1, [])
    assert "DATABASE_URL" in done.stderr


async def test_in_process(shell):
    reserve = call("mcp__shop__reserve", item="grinder", count=2)
    done = await shell.ask([call("mcp__shop__list_stock"), reserve, reserve], "in_process.py", "Go")
    assert done.results == [
        "beans: 40\ngrinder: 3",
        "Reserved.",
        "ERROR cannot reserve 2 of grinder; we have 1",
    ]
    assert done.stdout.endswith("Left in stock: {'beans': 40, 'grinder': 1}\n")


async def test_subagents(shell):
    ask = call("Agent", description="Ask south", prompt="20 kg from south?", subagent_type="buyer")
    steps = [call("mcp__shop__price_list", supplier="south"), call("mcp__shop__order")]
    async with mock_api([ask, *steps, "260 euros.", "South it is."]) as api:
        done = await shell.run("subagents.py", "Order.", **api.env)
    assert done.stdout == "Started: Ask south\nA buyer has completed: 260 euros.\nSouth it is.\n"
    assert "13 from 20 kg on" in last_result(api.requests[2])
    assert last_result(api.requests[3]) == "ERROR Permission to use mcp__shop__order is denied."


async def test_server_status(shell, nursery):
    servers = {
        "open": (await remote(nursery, "echo")).entry(),
        "locked": (await remote(nursery, "echo", token="a-token")).entry(),
        "gone": {"command": "no-such-program"},
    }
    await trio.Path(".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    done = await shell.run("server_status.py", ".mcp.json")
    connected, locked, gone, tools = done.stdout.splitlines()
    assert connected == "open is connected"
    assert locked.startswith("locked needs a token")
    assert gone.startswith("gone failed: the command 'no-such-program'")
    assert tools == "Tools that can be used: mcp__open__echo"


async def test_testing_your_own_agent(shell):
    command = [sys.executable, "-m", "pytest", shell.examples / "test_my_agent.py"]
    done = await shell.execute(command, {})
    assert done.returncode == 0, done.stdout
    assert "3 passed" in done.stdout
