"""Programs from outside Python that some tests need. CONTRIBUTING.md says how to get them."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("TRIO_MCP_HOST_TOOLS", ROOT / ".tools"))


def missing(reason):
    """Skip, unless this run has promised that everything is installed."""
    (pytest.fail if os.environ.get("TRIO_MCP_HOST_REQUIRE_TOOLS") else pytest.skip)(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not on the PATH")


def npm_program(name):
    """The path of a program from one of the npm packages that `nox -s tools` installs."""
    program("node")
    path = TOOLS / "node_modules" / ".bin" / name
    return str(path) if path.exists() else missing(f"{name} is missing; run `nox -s tools`")
