"""Calling the application from a task that is not the application's."""

import logging
from collections.abc import Callable

logger = logging.getLogger("trio_mcp_host")


def call_safely(option: str, callback: Callable[..., object], *arguments: object) -> None:
    """A callback that only observes must not cost a server its connection."""
    try:
        callback(*arguments)
    except Exception:
        logger.exception("the %s callback raised", option)
