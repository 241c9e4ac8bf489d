"""Parts of a request that a reply can do without, and what is remembered when one is refused.

Many users' conversations can share a client, and a 400 can quote any text of the request. So a
refusal alone proves nothing. It is remembered only once the request has worked without the
feature, and then for that conversation alone, unless both of these hold:

- the endpoint has never accepted a request with the feature, and
- the refusal cannot be a quotation, since the conversation does not contain the feature's name.

A feature written `name=value`, such as `effort=max`, is one value of a field. Whether a value is
taken can depend on the rest of the request, so its refusal is never shared.

Each image or PDF is such a feature too. A refusal does not say which file is at fault, so the
request is tried without one new file at a time, then without all new files, then without any. A
file is new unless the conversation's last successful request carried it.
"""

from collections.abc import Iterable, Mapping

from ._failures import FailedAttempt
from ._json import to_json
from ._protocol import ModelRequest

MAX_CONVERSATIONS = 4096  # One that is forgotten costs one more refused request.
MAX_FILES_TRIED_ALONE = 8  # Each costs a refused request.


class Features:
    """The optional features of one attempt. Writing the request's body fills in `used`."""

    def __init__(self, refused: Iterable[str] = ()) -> None:
        self.refused = frozenset(refused)
        self.used: set[str] = set()
        self.files: list[str] = []  # Oldest first, with those that cannot be left out.
        # The sets of files that attempts have gone without. This attempt's is the last.
        self.trials: list[frozenset[str]] = [frozenset()]
        self.suspects: list[str] = []  # The files that the trials choose from, oldest first.

    def use(self, name: str) -> bool:
        """Whether to send this feature."""
        if name not in self.refused:
            self.used.add(name)
        return name in self.used

    def use_file(self, name: str) -> bool:
        if is_used := self.use(name):
            self.files.append(name)
        return is_used


class Refusals:
    """One client's memory. `patterns` has a refusal's wording for each feature's name.

    The pattern of a feature that can be shared matches only text that contains its name.
    """

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = patterns
        self._is_accepted: dict[str, bool] = {}  # By the endpoint, whoever asks.
        # Of each conversation's last successful request. By `prefix_id`, the latest last.
        self._by_conversation: dict[str, Features] = {}

    def first_attempt(self, request: ModelRequest) -> Features:
        shared = (name for name, accepted in self._is_accepted.items() if not accepted)
        return Features([*shared, *self._last_success(request).refused])

    def _last_success(self, request: ModelRequest) -> Features:
        return self._by_conversation.get(request.prefix_id) or Features()

    def next_attempt(
        self, request: ModelRequest, features: Features, failure: FailedAttempt
    ) -> Features | None:
        """The same features without those that `failure` names, if it names any."""
        # A smaller `max_tokens` is the only form that can help a request that is too long.
        prefix = {"invalid_request": "", "too_long": "max_tokens="}.get(failure.kind)
        named = {
            name
            for name in features.used | features.trials[-1]
            if prefix is not None
            and name.startswith(prefix)
            and failure.mentions(self._patterns[name.partition("=")[0]])
        }
        files = dict.fromkeys([*features.suspects, *features.files])
        if fields := named - files.keys():
            fewer = Features(features.refused | fields)
            fewer.trials, fewer.suspects = features.trials, features.suspects
            return fewer
        suspects = [name for name in files if name in named]
        carried = self._last_success(request).files
        new = [name for name in suspects if name not in carried]
        alone = [[name] for name in reversed(new[-MAX_FILES_TRIED_ALONE:])]
        for trial in map(frozenset, (*alone, new, suspects)):
            if trial not in features.trials:
                # The last trial's files come back, unless the refusal is now of another kind.
                other = Features((features.refused - named) | trial)
                other.trials, other.suspects = [*features.trials, trial], suspects
                return other
        return None

    def learn(self, request: ModelRequest, first: Features, worked: Features) -> None:
        self._is_accepted.update({name: True for name in worked.used if "=" not in name})
        refused = worked.refused - first.refused
        if request.prefix_id and (refused or worked.files):
            self._by_conversation.pop(request.prefix_id, None)
            self._by_conversation[request.prefix_id] = worked
            if len(self._by_conversation) > MAX_CONVERSATIONS:
                del self._by_conversation[next(iter(self._by_conversation))]
        if not refused:
            return
        given = request.system, request.messages, request.tools, request.thinking, request.betas
        text = to_json([*given, request.effort]).lower()
        shared = (name for name in refused if "=" not in name and name not in text)
        self._is_accepted = dict.fromkeys(shared, False) | self._is_accepted
