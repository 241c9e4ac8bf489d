"""Test your agent without a model, a process or a real second: everything runs on Trio's clock."""

from ._model import ScriptedModel, tool_call
from ._server import FakeServer
from ._sweep import sweep_cancellation

__all__ = ["FakeServer", "ScriptedModel", "sweep_cancellation", "tool_call"]
