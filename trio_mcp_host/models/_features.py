"""This module finds out which optional parts of a request a server refuses, and remembers them.

A feature is a part of a request that a reply can do without. When a server's error names one, the
client sends the request again at once, in another form:

- `cache_control`, `stream_options`, `include`, `prompt_cache_key` or a value of `thinking` is left
  out.
- The field `max_tokens` becomes `max_completion_tokens`, as Azure requires.
- The default `max_tokens` is lowered to 8,192, and then to 4,096.
- An effort beyond `low` or `high` becomes the nearer of those, and is then left out.
- Gemini gets a placeholder signature, and Mistral an extra message (see `_chat_request.py`).

Many users' conversations can share a client, and a 400 can quote any text of the request. So a
refusal alone proves nothing. It is remembered only once the request has worked without the feature,
and then for that conversation alone, unless both of these hold:

- the endpoint has never accepted a request with the feature, and
- the refusal cannot be a quotation, since the conversation does not contain the feature's name.

A feature written `name=value`, such as `effort=max`, is one value of a field. Whether a value is
accepted can depend on the rest of the request, so its refusal is never shared.

Each image or PDF is such a feature too. A refusal does not say which file is at fault, so the
request is tried without one of the 8 newest new files at a time, then without all new files, and
then without any. A file is new unless the conversation's last successful request carried it.
"""

from collections.abc import Iterable, Mapping

from ._failures import FailedAttempt
from ._json import to_json
from ._protocol import ModelRequest

MAX_CONVERSATIONS = 4096  # Forgetting a conversation costs it one more refused request.
MAX_FILES_TRIED_ALONE = 8  # Each such trial may cost a refused request.


class Features:
    """The optional features of one attempt.

    Attributes:
        refused: The features to leave out.
        used: The features that the request has. Building the body fills this in, through `use`.
        files: The request's files, oldest first, including those that cannot be left out.
        trials: The set of files that each attempt so far has left out. The last is this attempt's.
        suspects: The files that the trials choose from, oldest first.
    """

    def __init__(self, refused: Iterable[str] = ()) -> None:
        self.refused = frozenset(refused)
        self.used: set[str] = set()
        self.files: list[str] = []
        self.trials: list[frozenset[str]] = [frozenset()]
        self.suspects: list[str] = []

    def use(self, name: str) -> bool:
        """Return whether to send this feature, and record it as used if so."""
        if name not in self.refused:
            self.used.add(name)
        return name in self.used

    def use_file(self, name: str) -> bool:
        if is_used := self.use(name):
            self.files.append(name)
        return is_used


class Refusals:
    """What one client has learnt about the features that its server refuses.

    `patterns` maps each feature's name to a regular expression for its refusal. If a feature's
    refusal can be shared between conversations, its pattern must match only text that contains the
    feature's name.
    """

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = patterns
        # Shared by all conversations: whether the endpoint accepts each feature.
        self._is_accepted: dict[str, bool] = {}
        # The features of each conversation's last successful request, by `prefix_id`, oldest first.
        self._by_conversation: dict[str, Features] = {}

    def first_attempt(self, request: ModelRequest) -> Features:
        shared = (name for name, accepted in self._is_accepted.items() if not accepted)
        return Features([*shared, *self._last_success(request).refused])

    def _last_success(self, request: ModelRequest) -> Features:
        return self._by_conversation.get(request.prefix_id) or Features()

    def next_attempt(
        self, request: ModelRequest, features: Features, failure: FailedAttempt
    ) -> Features | None:
        """Return the features to try after `failure`, or `None` if no other form may help."""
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
                # Put back the files that the last trial left out, unless the error is now about
                # something else.
                other = Features((features.refused - named) | trial)
                other.trials, other.suspects = [*features.trials, trial], suspects
                return other
        return None

    def learn(self, request: ModelRequest, first: Features, worked: Features) -> None:
        """Remember the features that `worked`, after starting with the features `first`."""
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
