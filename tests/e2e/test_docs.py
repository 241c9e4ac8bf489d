"""The manual's code type-checks, its links lead somewhere, and it covers the whole API."""

import importlib
import os
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import attrs
import pytest

from tests.support.manual import FENCE, docstring_examples, python_blocks, read
from tests.support.outside import ROOT
from trio_mcp_host import AgentOptions

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples" / "README.md"])
EXAMPLES = sorted(ROOT.glob("examples/**/*.py"))

LINK = re.compile(r"\]\(([^)\s]+)|^\[[^]]+\]: +(\S+)", re.MULTILINE)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def anchors(page):
    headings = re.findall(r"^#+ +(.+)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    return [inline or reference for inline, reference in LINK.findall(prose)]


def leads_somewhere(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if url.fragment and target.suffix == ".md" and target.exists():
        return url.fragment in anchors(target)
    return target.exists()


def test_all_code_type_checks(tmp_path):
    sources = [(page, code) for page in PAGES for code in python_blocks(read(page))]
    assert sources
    # `nox -s frameworks` checks those that need another agent framework.
    sources += [(path, read(path)) for path in EXAMPLES if not path.name.startswith("with_")]
    modules = sorted(ROOT.glob("trio_mcp_host/**/*.py"))
    sources += [(path, code) for path in modules for code in docstring_examples(path)]
    for number, (_, code) in enumerate(sources):
        (tmp_path / f"block_{number}.py").write_text(code, encoding="utf-8")
    # Annotations are optional in a short example, but what it does is checked in any case.
    strictness = ["--strict", "--allow-untyped-defs", "--allow-incomplete-defs"]
    strictness += ["--allow-untyped-calls", "--allow-any-generics", "--follow-imports=silent"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *strictness, f"--cache-dir={ROOT}/.mypy_cache/docs", "."],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": f"{ROOT}{os.pathsep}{ROOT}/examples/postgres"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    report = re.sub(r"block_(\d+)\.py", lambda m: name_of(sources[int(m[1])][0]), done.stdout)
    assert done.returncode == 0, report + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_files_that_are_named_exist():
    text = " ".join(map(read, PAGES))
    named = set(re.findall(r"[` ]((?:tests|benchmarks|examples)/[\w/-]+\.\w+)", text))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_page_is_in_the_readmes_index():
    index = read(ROOT / "README.md").partition("## Manual")[2]
    assert [name_of(page) for page in PAGES if f"({name_of(page)})" not in index] == ["README.md"]


def test_every_page_of_the_manual_has_its_examples_run():
    pages = {page.stem.replace("-", "_") for page in ROOT.glob("docs/*.md")} - {"architecture"}
    assert pages == {
        path.stem.removeprefix("test_") for path in ROOT.glob("tests/manual/test_*.py")
    }


def test_every_example_is_listed():
    page = ROOT / "examples" / "README.md"
    listed = {(page.parent / link).resolve() for link in links(page)}
    assert [name_of(path) for path in EXAMPLES if path.resolve() not in listed] == []


@pytest.mark.parametrize("module", ["", ".models", ".testing", ".types", ".aio", ".sync"])
def test_every_public_name_is_in_the_reference(module):
    page = ROOT / "docs" / "api.md"
    code = re.findall(r"`[^`\n]+`", read(page)) + list(python_blocks(read(page)))
    mentioned = set(re.findall(r"\w+", " ".join(code)))
    names = importlib.import_module(f"trio_mcp_host{module}").__all__
    assert [name for name in names if name not in mentioned] == []


def test_every_option_is_in_the_settings():
    page = read(ROOT / "docs" / "settings.md")
    options = [field.alias for field in attrs.fields(AgentOptions) if field.init]
    guide = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
    only_for_the_sdk = """
        add_dirs ask_when_auto_mode_cannot_check cli_path client_app debug_stderr extra_args
        enable_file_checkpointing include_hook_events max_buffer_size resume_drops_turn
        resume_session_at sandbox session_store_flush settings task_budget user
        wait_for_background_agents
    """
    pages = dict.fromkeys(only_for_the_sdk.split(), guide)
    assert [name for name in options if f"`{name}`" not in pages.get(name, page)] == []


def test_every_guarantee_names_a_test_that_exists():
    named = re.findall(r"`(\w+/test_\w+\.py)::(\w+)`", read(ROOT / "docs/evidence/guarantees.md"))
    assert named
    for file, test in named:
        assert re.search(rf"\b{test}\b", read(ROOT / "tests" / file)), f"{file}::{test}"
