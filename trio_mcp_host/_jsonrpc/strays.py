"""This module decides what to do with output that is not a proper reply.

There are three cases: a log line that quotes a reply, a reply with no usable id, and a line that is
over the size limit. Each class decides one of them for a `Peer`, from what it has seen on that
connection. None of them matters for a server that keeps to the protocol.
"""

import logging

from .._json import JsonObject
from .codes import METHOD_NOT_FOUND
from .failures import ErrorReply, Fault
from .framing import Overflow
from .transport import HANDSHAKES, ServerEndpoint
from .wire import Quoted

logger = logging.getLogger("trio_mcp_host")

MAX_SKIPPED_LINES_LOGGED = 100


class LogLines:
    """Tells a log line that quotes a reply from a real reply with text around it.

    Some servers wrap every reply in the same text, such as a shell prompt. The handshake's reply
    shows that wrapping, and later replies count only if they have the same.
    """

    def __init__(self, endpoint: ServerEndpoint) -> None:
        self._endpoint = endpoint
        self._usual_wrapping: object = None
        self._skipped = 0

    def is_the_reply(self, quoted: Quoted, method: str) -> bool:
        """Whether `quoted` is the real reply to the open request of this `method`."""
        result = quoted.reply.get("result")
        if method in HANDSHAKES and isinstance(result, dict):
            if "protocolVersion" in result or "supportedVersions" in result:
                self._usual_wrapping = quoted.wrapping
        return quoted.wrapping == self._usual_wrapping

    def note_skipped(self, line: bytes) -> None:
        if line.strip() and self._skipped < MAX_SKIPPED_LINES_LOGGED:
            self._skipped += 1
            name = self._endpoint.config.name
            logger.info("%r sent what is not JSON-RPC: %r", name, self.excerpt(line))

    def excerpt(self, line: bytes) -> str:
        return self._endpoint.redact(line[:8192].decode(errors="replace"))[:200]


class RepliesWithoutId:
    """Decides whether a reply with no usable id answers a notification or a request.

    A notification must not be answered, but some servers answer each one, with no id or a made-up
    one. Such a reply should be dropped. Other servers lose the id when a request makes them fail.
    That reply must fail the request, which would otherwise wait until its timeout.

    The two can look the same. So this class counts the notifications that could still be answered,
    and learns whether this server answers them.
    """

    def __init__(self) -> None:
        self._unanswered = 0
        self._last_id_before = 0  # The id of the last request that was sent before a notification.
        self._ignores_notifications = False

    def note_notification(self, last_id: int) -> None:
        self._unanswered += 1
        self._last_id_before = last_id

    def note_reply(self, request: int) -> None:
        # The server has replied to a later request, so it has read those notifications and left
        # them unanswered.
        if self._unanswered and request > self._last_id_before:
            self._unanswered, self._ignores_notifications = 0, True

    def fault_in(self, outcome: JsonObject | Fault, possible_owners: int) -> Fault | None:
        """Return the fault for the requests that the reply may answer, or `None` to drop it.

        `possible_owners` is the number of those requests.
        """
        no_such_method = isinstance(outcome, ErrorReply) and outcome.code == METHOD_NOT_FOUND
        if self._unanswered and (not outcome or no_such_method or not self._ignores_notifications):
            self._unanswered -= 1
            return None
        if not outcome or (no_such_method and possible_owners != 1):
            return None
        if isinstance(outcome, ErrorReply):
            return outcome
        return Fault("its reply has no id that we know")


class LongLines:
    """Decides when to fail a request for a line that is over the size limit.

    Such a line is reported twice: when it reaches the limit, and at its end, where its id may be.
    It should be refused only once, and as soon as it is clear which request it answers.
    """

    def __init__(self) -> None:
        self._has_refused = False

    def is_due(self, line: Overflow, *, is_addressed: bool, has_one_owner: bool) -> bool:
        """Whether to refuse `line` now.

        `is_addressed` says that the transport knows which request the line answers, and
        `has_one_owner` that only one request is open.
        """
        ends = line.ends
        is_text = b"{" not in ends.head  # Probably a log line, which is harmless if it ends.
        owner_is_clear = ends.could_be_reply and (is_addressed or (has_one_owner and not is_text))
        last_chance = line.final and not (is_text and ends.tail)
        is_due = ends.id is not None or owner_is_clear or last_chance
        is_repeat = line.final and self._has_refused
        self._has_refused = is_due and not line.final
        return is_due and not is_repeat
