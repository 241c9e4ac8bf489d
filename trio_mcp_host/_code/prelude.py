"""Holds the source of `call_tool` and the other functions that every program can use.

This source runs in the worker before the program. It shares the program's globals, so its private
names start with an underscore. A program can still change them, so the host checks everything that
arrives through `_request`.
"""

REQUEST = "_request"  # The only function that calls the host. It takes a name and JSON text.
SEARCH_NAME = "_search_name"  # A global that the host sets.
UNAWAITED = "_unawaited[0]"  # An expression for the number of calls that were never awaited.

SOURCE = """
from json import dumps as _dumps

_unawaited = [0]

async def _send(name, text):
    _unawaited[0] -= 1
    return await _request(name, text)

def call_tool(name, arguments=None):
    text = _dumps({} if arguments is None else arguments, allow_nan=False, ensure_ascii=False)
    _unawaited[0] += 1
    return _send(name, text)

def search_tools(query, max_results=5):
    return call_tool(_search_name, {"query": query, "max_results": max_results})

def read_result(path):
    return call_tool("ReadToolOutput", {"path": path})
"""
