"""A small catalogue for the search tests."""

from trio_mcp_host import ToolInfo
from trio_mcp_host._tools.search import Index


def tool(server, name, description="", schema=None):
    return ToolInfo(
        name=f"mcp__{server}__{name}",
        server=server,
        tool=name,
        description=description,
        input_schema={} if schema is None else schema,
    )


CATALOGUE = [
    tool("files", "create_directory", "Create a directory."),
    tool("files", "delete_file", "Delete a file."),
    tool("files", "read_file", "Return the contents of a file."),
    tool("forge", "createPullRequest", "Propose changes on GitHub."),
    tool("hackernews", "top_stories", "The front page."),
    tool("rail", "cx", "查询火车余票"),
    tool(
        "weather",
        "forecast",
        "Precipitation for a city.",
        {"properties": {"unit": {"anyOf": [{"enum": ["celsius", 5]}]}}},
    ),
]


async def filled(tools=CATALOGUE):
    index = Index()
    for server in dict.fromkeys(t.server for t in tools):
        await index.put(server, [t for t in tools if t.server == server])
    return index


def names(tools):
    return [t.tool for t in tools]
