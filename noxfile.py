"""`nox` runs the tests and the checks. The other sessions are opt-in: see CONTRIBUTING.md."""

import os
import shutil
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = nox.project.python_versions(PROJECT)
TOOLS = os.environ.get("TRIO_MCP_HOST_TOOLS", str(Path(".tools").resolve()))

NPM_PACKAGES = [
    "@bytebase/dbhub@2.1.0",
    "@modelcontextprotocol/client@2.6.0",
    "@modelcontextprotocol/conformance@0.2.0-alpha.12",
    "@modelcontextprotocol/server-everything@2026.8.31",
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "oidc-provider@9.16.1",
]
CLAUDE_AGENT_SDK = "claude-agent-sdk==0.2.205"
CLIENT_PEERS = ["fastmcp~=4.2", "openai-agents~=0.28.0", "pydantic-ai-slim[mcp]~=2.82"]
FRAMEWORKS = [
    "ipykernel~=7.4",
    "langchain~=1.7",
    "langchain-anthropic",
    "openai-agents~=0.28.0",
    "pydantic-ai-slim[anthropic]~=2.82",
    "fastmcp~=4.2",
]
REAL_CLIENTS = [
    "@anthropic-ai/claude-code@2.1.358",
    "@google/gemini-cli@0.72.0",
    "@modelcontextprotocol/client@2.6.0",
    "@modelcontextprotocol/ext-apps@2.2.0",
    "@modelcontextprotocol/inspector@2.12.0",
    "@modelcontextprotocol/server-basic-vanillajs@2.0.3",
    "@modelcontextprotocol/server-system-monitor@2.0.3",
    "@openai/codex@0.177.3",
]
MCP_PROXY = ["mcp-proxy~=0.13.0", "mcp<2"]
SUPERGATEWAY = "supergateway@4"

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = False
nox.options.download_python = "never"


@nox.session(python=PYTHONS)
def tests(session):
    """Run the test suite."""
    session.install("-e", ".[test]")
    session.run("pytest", *session.posargs)


@nox.session
def lint(session):
    """Check the formatting, and run ruff and flake8-async."""
    session.install("ruff~=0.17.8", "flake8-async~=26.8")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    sources = map(str, Path("trio_mcp_host").rglob("*.py"))
    session.run("flake8-async", "--enable=ASYNC101,ASYNC119,ASYNC900,ASYNC913", *sources, log=False)


@nox.session
def types(session):
    """Check the package's types with mypy."""
    session.install(
        "-e",
        ".[code,embeddings,serve]",
        "mypy~=2.5",
        "types-jsonschema",
        "types-pyyaml",
        "types-regex",
    )
    session.run("mypy", "--strict", "trio_mcp_host")


@nox.session
def layers(session):
    """Check that imports follow the layers in pyproject.toml."""
    session.install("-e", ".", "import-linter")
    session.run("lint-imports")


@nox.session(python=False, default=False)
def tools(session):
    """Install the npm packages that tests and the conformance suite use."""
    install_from_npm(session, TOOLS, *NPM_PACKAGES)


def install_from_npm(session, folder, *packages):
    if not shutil.which("npm"):
        session.error("this needs Node.js 22.5 or later")
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock", "--loglevel=error"]
    session.run("npm", "install", "--prefix", folder, *flags, *packages, external=True)


@nox.session(python=PYTHONS[0], venv_backend="uv", default=False)
def lowest(session):
    """Run the tests on the lowest version of each dependency that we declare."""
    session.install("--resolution=lowest-direct", "-e", ".[test]")
    session.run("pytest", *session.posargs)


@nox.session(default=False)
def fuzz(session):
    """Run the property tests with fresh seeds and many more examples."""
    session.install("-e", ".[test]")
    files = session.posargs or ["tests/jsonrpc/test_parsers.py", "tests/config/test_expand.py"]
    session.run("pytest", "--hypothesis-profile=fuzz", "--timeout=0", *files)


@nox.session(default=False, requires=["tools"])
def conformance(session):
    """Run the official suite's client scenarios."""
    session.install("-e", ".[test]")
    session.run("python", "tests/conformance/run.py", *session.posargs)


@nox.session(default=False)
def compat(session):
    """Run one program on both claude_agent_sdk and this package, and the SDK's store suite."""
    session.install("-e", ".[test]", CLAUDE_AGENT_SDK)
    session.run("python", "tests/compat/stores.py")
    session.run("python", "tests/compat/run.py", *session.posargs)


@nox.session(default=False)
def frameworks(session):
    """Run the examples for a Jupyter kernel and other agent frameworks, and a FastMCP server."""
    session.install("-e", ".[test]", *FRAMEWORKS)
    session.run("mypy", *map(str, Path("examples/frameworks").glob("with_*.py")))
    session.run("pytest", "tests/e2e/test_frameworks.py", *session.posargs)


@nox.session(default=False)
def surroundings(session):
    """Run a program under gevent, and one that PyInstaller has built."""
    session.install("-e", ".[test]", "gevent~=26.9", "pyinstaller~=6.22")
    session.run("pytest", "-n0", "tests/e2e/test_surroundings.py", *session.posargs)


@nox.session(default=False)
def real_model(session):
    """Have a small local model call a real server's tool, through each model API."""
    session.install("-e", ".", "gguf", "huggingface-hub", "ml-dtypes", "numpy", "safetensors")
    folder = session.posargs or [str(session.cache_dir / "real-model")]
    session.run("python", "tests/real_model/run.py", *folder)


@nox.session(default=False)
def real_clients(session):
    """Use the gateway from Claude Code, Codex, Gemini CLI, the Inspector and MCP Apps."""
    session.install("-e", ".[test]")
    folder = str(session.cache_dir.resolve() / "real-clients")
    install_from_npm(session, folder, *REAL_CLIENTS)
    node = shutil.which("node")
    session.run("python", "tests/real_clients/run.py", folder, node, *session.posargs)


@nox.session(default=False)
def soak(session):
    """Make many calls to many servers, while killing them."""
    session.install("-e", ".[test]")
    session.run("python", "benchmarks/soak.py", *session.posargs)


@nox.session(default=False)
def soak_users(session):
    """Run many users' queries at once on one host, with few descriptors."""
    session.install("-e", ".[test]")
    session.run("python", "benchmarks/soak_users.py", *session.posargs)


@nox.session(default=False)
def soak_gateway(session):
    """Serve many users through server restarts, gateway restarts and reloads."""
    session.install("-e", ".[serve]")
    session.run("python", "benchmarks/soak_gateway.py", *session.posargs)


@nox.session(default=False)
def bench_stores(session):
    """Measure the SQLite store with a long history, many queries at once, and a locked file."""
    session.install("-e", ".")
    session.run("python", "benchmarks/stores.py", *session.posargs)


@nox.session(default=False)
def bench(session):
    """Measure this package and its peers in one run."""
    session.install(
        "--compile-bytecode" if session.venv_backend == "uv" else "--compile",
        ".[test]",
        CLAUDE_AGENT_SDK,
        *CLIENT_PEERS,
    )
    programs = Path(session.virtualenv.location, "programs").resolve()
    install_from_npm(session, programs, *NPM_PACKAGES, SUPERGATEWAY)
    (programs / "node").unlink(missing_ok=True)
    (programs / "node").symlink_to(shutil.which("node"))
    session.run("python", "-m", "venv", programs / "python")  # It needs an older `mcp`.
    session.run(programs / "python/bin/pip", "install", "--quiet", *MCP_PROXY, external=True)
    session.run("python", "benchmarks/compare.py", *session.posargs)
