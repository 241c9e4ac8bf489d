"""What to make of that which is not a proper reply: log lines, lost ids and endless lines.

Each class here answers one question for a `Peer`, from what it has seen on that connection. None of
them comes into play with a server that keeps to the protocol.
"""

import logging

from .._json import JsonObject
from .codes import METHOD_NOT_FOUND
from .failures import ErrorReply, Fault
from .framing import Overflow
from .transport import HANDSHAKES, Endpoint
from .wire import Quoted

logger = logging.getLogger("trio_mcp_host")

MAX_SKIPPED_LINES_LOGGED = 100


class LogLines:
    """Tells a log line that quotes a reply from the reply of a server that wraps every one.

    Some do, as in a prompt. The handshake shows which, and how.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._usual_wrapping: object = None
        self._skipped = 0

    def is_the_reply(self, quoted: Quoted, method: str) -> bool:
        """`method` is that of the open request whose id it has."""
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
    """Tells a server's answers to our notifications from replies whose id it has mislaid.

    A notification must not be answered, but some servers answer each one, with no id or a made-up
    one. Others lose the id when a request makes them crash. The first kind is to be dropped. The
    second must fail a request, which would otherwise wait in vain. They can look the same, so we
    count the notifications that could still be answered, and watch whether this server does so.
    """

    def __init__(self) -> None:
        self._unanswered = 0
        self._last_id_before = 0  # Of the last request that went before a notification.
        self._ignores_notifications = False

    def note_notification(self, last_id: int) -> None:
        self._unanswered += 1
        self._last_id_before = last_id

    def note_reply(self, request: int) -> None:
        if self._unanswered and request > self._last_id_before:  # It has read past them all.
            self._unanswered, self._ignores_notifications = 0, True

    def fault_in(self, outcome: JsonObject | Fault, possible_owners: int) -> Fault | None:
        """What the requests that it may belong to fail with, unless it is to be dropped."""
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
    """Says when to refuse a line that is over the limit: once, as soon as we know whose it is.

    We hear of it when it reaches the limit, and again at its end, where its id may be.
    """

    def __init__(self) -> None:
        self._has_refused = False

    def is_due(self, line: Overflow, *, is_addressed: bool, has_one_owner: bool) -> bool:
        """`is_addressed` if the wire says whose it is, `has_one_owner` if it can only be one's."""
        ends = line.ends
        is_text = b"{" not in ends.head  # A log line, which does no harm if it ends.
        owner_is_clear = ends.could_be_reply and (is_addressed or (has_one_owner and not is_text))
        last_chance = line.final and not (is_text and ends.tail)
        is_due = ends.id is not None or owner_is_clear or last_chance
        is_repeat = line.final and self._has_refused
        self._has_refused = is_due and not line.final
        return is_due and not is_repeat
