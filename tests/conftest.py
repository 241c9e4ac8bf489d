import functools
import json
import os
import tempfile
import time

import attrs
import hypothesis
import pytest
import trio

from tests.support.messages_api import TOOL_CHANGE_BETAS, check_rules, context
from tests.support.model_api import anthropic_body
from trio_mcp_host.testing import ScriptedModel

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.register_profile(
    "fuzz", hypothesis.settings.get_profile("quick"), derandomize=False, max_examples=5000
)
hypothesis.settings.load_profile("quick")

CLEARED = ("ANTHROPIC_", "OPENAI_", "CLAUDE_", "MCP_", "XDG_", "ENABLE_TOOL_SEARCH", "MAX_MCP_")
CLEARED += ("TRIO_MCP_HOST_STORE",)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Whole programs and property tests stay out of the fast tier without being marked."""
    for item in items:
        if item.path.parent.name in ("e2e", "manual") or hypothesis.is_hypothesis_test(item.obj):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def new_folder(tmp_path_factory):
    """`mktemp` lists all that it has made each time, which is slow after thousands of tests."""
    return functools.partial(tempfile.mkdtemp, dir=tmp_path_factory.mktemp("isolated"))


@pytest.fixture(autouse=True)
def isolated(new_folder, monkeypatch):
    """No test sees the developer's home, keys, settings, proxies or `.mcp.json`."""
    for name in list(os.environ):
        if name.startswith(CLEARED) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", new_folder(prefix="home"))
    monkeypatch.chdir(new_folder(prefix="cwd"))


@pytest.fixture(autouse=True)
def under_todays_rules(monkeypatch):
    """Every `ScriptedModel` stands for a Claude model that checks its prefix."""
    reply = ScriptedModel.reply

    @functools.wraps(reply)
    async def checked(self, request, on_event=None):
        self._append_only = True
        body = json.loads(anthropic_body(request, native_tool_search=True))
        betas = {*TOOL_CHANGE_BETAS, *request.betas}
        seen = [item[1:] for item in context(check_rules(body, betas))]
        # Any reply may have had thinking, which is bound to all that came before it.
        bound = vars(self).setdefault("bound", {})
        before = bound.get(request.prefix_id, [])
        assert seen[: len(before)] == before, "the block is bound to a different conversation"
        answer = await reply(self, request, on_event)
        is_sent_back = answer.stop_reason != "refusal"
        is_sent_back &= not request.server_tools  # Those requests stand alone.
        if is_sent_back and any(block["type"] != "thinking" for block in answer.content):
            bound[request.prefix_id] = seen
        return answer

    monkeypatch.setattr(ScriptedModel, "reply", checked)


@attrs.define
class HastyClock(trio.abc.Clock):
    """Real time, except that it skips any wait of under two seconds, such as a first backoff.

    A `MockClock` that jumps would also skip to a request's deadline while a real socket is busy.
    """

    _skipped: float = 0

    def start_clock(self):
        pass

    def current_time(self):
        return time.perf_counter() + self._skipped

    def deadline_to_sleep_time(self, deadline):
        wait = deadline - self.current_time()
        if 0 < wait < 2:
            self._skipped += wait
            return 0
        return wait


@pytest.fixture
def hasty_clock():
    return HastyClock()
