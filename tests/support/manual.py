"""Reads the code blocks of the manual, so that tests can check and run them."""

import re
import textwrap

from tests.support.outside import ROOT

FENCE = re.compile(r"^ *```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```$", re.MULTILINE)


def read(path):
    return path.read_text(encoding="utf-8")


def python_blocks(text):
    """Each block, after as many blank lines as keep its line numbers those of the page."""
    for block in FENCE.finditer(text):
        if block["language"] in ("python", "py"):
            yield "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])


def example(page, heading=None, language="python"):
    """The first block in this language on a page of `docs/`, or the first after a heading."""
    text = read(ROOT / "docs" / page)
    start = re.search(rf"^#+ {re.escape(heading)}$", text, re.MULTILINE).end() if heading else 0
    blocks = (block for block in FENCE.finditer(text, start) if block["language"] == language)
    return textwrap.dedent(next(blocks)["code"])


def docstring_examples(path):
    """Each `Example:` in a source file, as a module. An example may assume a `host`, and names."""
    door = next(
        (f".{name}" for name in ("aio", "sync") if name in (path.stem, path.parent.name)), ""
    )
    models = ".aio.models" if door == ".aio" else ".models"
    text = read(path)
    for block in re.finditer(r"^( *)Example:\n((?:\n|\1 .*\n)+)", text, re.MULTILINE):
        lines = ["# mypy: disable-error-code=name-defined", "import trio"]
        lines += [f"from trio_mcp_host{end} import *" for end in (door, models, ".testing")]
        start = "\n".join([*lines, "async def example(host: Host):"])
        code = textwrap.indent(textwrap.dedent(block[2]), "    ")
        yield start + "\n" * max(1, text.count("\n", 0, block.start(2)) - len(lines)) + code
