"""Parts of a request that a reply can do without, and what is remembered when one is refused.

Many users' conversations can share a client, and a 400 can quote any text of the request. So a
refusal alone proves nothing. It is remembered only once the request has worked without the
feature, and then for that conversation alone, unless both of these hold:

- the endpoint has never accepted a request with the feature, and
- the refusal cannot be a quotation, since the conversation does not contain the feature's name.

A feature written `name=value`, such as `effort=max`, is one value of a field. Whether a value is
taken can depend on the rest of the request, so its refusal is never shared.
"""

from collections.abc import Iterable, Mapping

from ._failures import Failure
from ._json import to_json
from ._protocol import ModelRequest

MAX_CONVERSATIONS = 4096  # One that is forgotten costs one more refused request.


class Features:
    """The optional features of one attempt. Writing the request's body fills in `used`."""

    def __init__(self, refused: Iterable[str] = ()) -> None:
        self.refused = frozenset(refused)
        self.used: set[str] = set()

    def use(self, name: str) -> bool:
        """Whether to send this feature."""
        if name not in self.refused:
            self.used.add(name)
        return name in self.used


class Refusals:
    """One client's memory. `patterns` has a refusal's wording for each feature's name.

    The pattern of a feature that can be shared matches only text that contains its name.
    """

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = patterns
        self._is_accepted: dict[str, bool] = {}  # By the endpoint, whoever asks.
        self._by_conversation: dict[str, frozenset[str]] = {}  # By `prefix_id`, the latest last.

    def first_attempt(self, request: ModelRequest) -> Features:
        shared = (name for name, accepted in self._is_accepted.items() if not accepted)
        return Features([*shared, *self._by_conversation.get(request.prefix_id, ())])

    def next_attempt(self, features: Features, failure: Failure) -> Features | None:
        """The same features without those that `failure` names, if it names any."""
        # A smaller `max_tokens` is the only form that can help a request that is too long.
        prefix = {"invalid_request": "", "too_long": "max_tokens="}.get(failure.kind)
        named = [
            name
            for name in features.used
            if prefix is not None
            and name.startswith(prefix)
            and failure.mentions(self._patterns[name.partition("=")[0]])
        ]
        return Features([*features.refused, *named]) if named else None

    def learn(self, request: ModelRequest, first: Features, worked: Features) -> None:
        self._is_accepted.update({name: True for name in worked.used if "=" not in name})
        if not (refused := worked.refused - first.refused):
            return
        given = request.system, request.messages, request.tools, request.thinking, request.betas
        text = to_json([*given, request.effort]).lower()
        shared = (name for name in refused if "=" not in name and name not in text)
        self._is_accepted = dict.fromkeys(shared, False) | self._is_accepted
        if request.prefix_id:
            self._by_conversation.pop(request.prefix_id, None)
            self._by_conversation[request.prefix_id] = worked.refused
            if len(self._by_conversation) > MAX_CONVERSATIONS:
                del self._by_conversation[next(iter(self._by_conversation))]
