"""Test your agent without a real model, a process or any waiting. See docs/testing.md."""

from ._model import ScriptedModel, tool_call
from ._server import FakeServer
from ._sweep import sweep_cancellation

__all__ = ["FakeServer", "ScriptedModel", "sweep_cancellation", "tool_call"]
