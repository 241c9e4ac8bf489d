"""This module reads the users file, and edits it for `users add` and `users remove`.

The file is `{"version": 1, "users": {...}, "variables": [...], "identityProvider": {...}}`, or just
the map of names to users. It decides who gets in, so it is read strictly: an unknown field is an
error, and `${VAR}` is refused.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from ..._config.read.expand import expand
from ..._config.read.fields import BadEntry, Fields
from ..._config.read.files import FileObject, parse_document, read_text
from ..._drafts import draft_of
from ..._errors import ConfigError
from ..._host.shared import default_token_dir
from ..._values import closest, env_name
from ..user import GatewayUser, Identity, variable_name
from .stored import token_folder

FORMAT_VERSION = 1
HASHED = "sha256:"

_PROVIDER = "identityProvider"
_TOP = ("version", "users", "variables", _PROVIDER)
_COMMENTS = ("//", "_comment", "$schema")
_RIGHTS = ("allow", "deny", "env")
_PROVIDER_TEXTS = ("issuer", "audience", "jwksUri", "claim", "clientId", "clientSecret")
# A name has no colon, so it cannot clash with those of the provider's `others` (`sub:SUBJECT`).
_NAME = re.compile(r"\w[\w.@+ -]{0,127}(?<! )")


@attrs.frozen(kw_only=True)
class ProviderSettings:
    """The file's `identityProvider`, without `others`."""

    issuer: str
    audience: str | None
    jwks_uri: str | None
    claim: str
    scopes: tuple[str, ...]
    client_id: str | None
    client_secret: str | None = attrs.field(repr=False)


@attrs.frozen(kw_only=True, repr=False)
class UserList:
    """The content of one version of the file, indexed for lookups."""

    by_name: Mapping[str, Identity] = attrs.field(factory=dict)  # Disabled users are left out.
    by_hash: Mapping[str, str] = attrs.field(factory=dict)  # The name for each token's hash.
    by_subject: Mapping[str, str] = attrs.field(factory=dict)
    # Each name's `Identity.key`, disabled users included.
    keys: Mapping[str, str] = attrs.field(factory=dict)
    variables: frozenset[str] = frozenset()
    provider: ProviderSettings | None = None
    others: GatewayUser | None = None  # The rules and variables for the provider's unlisted users.

    def with_token(self, token: str) -> Identity | None:
        return self.by_name.get(self.by_hash.get(hash_of(token), ""))

    def with_subject(self, subject: str) -> Identity | None:
        """Return the user whom the provider knows as `subject`: listed, or one of the `others`."""
        if subject in self.by_subject:
            return self.by_name.get(self.by_subject[subject])
        if not (self.provider and self.others):
            return None
        user = attrs.evolve(self.others, name=f"{self.provider.claim}:{subject}")
        return Identity(user, json.dumps([self.provider.issuer, user.name]), subject)

    def find(self, name: str, subject: str | None) -> Identity | None:
        """Look up a user of an earlier version of the file, by their subject if they had one."""
        return self.with_subject(subject) if subject else self.by_name.get(name)

    def keys_ended_since(self, before: "UserList") -> set[str]:
        """Return the `Identity.key` of each user of `before` who is no user here."""
        # A person who came in as one of the `others`, and who is now listed or disabled by name,
        # has a new key too.
        earlier = [*before.by_name.values(), *map(before.with_subject, self.by_subject)]
        current = {identity.key for identity in self.by_name.values()}
        return {identity.key for identity in earlier if identity} - current


def hash_of(token: str) -> str:
    return HASHED + hashlib.sha256(token.encode()).hexdigest()


def is_safe_url(url: str) -> bool:
    """Whether `url` is well formed, and is HTTPS or plain HTTP on loopback."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        if re.fullmatch(r"[!#-\[\]-~]+", url) and parts.hostname and parts.port != 0:
            return parts.scheme == "https" or (parts.scheme == "http" and is_local)
    return False


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


@attrs.frozen
class UsersFile:
    """A JSON file that lists a gateway's users, for `open_gateway(users=...)`.

    A gateway follows the file: a request that arrives after an edit is judged by the edited file.
    An edit that cannot be read changes nothing, and is logged. The team gateway guide describes the
    fields. The methods of this class block.

    Attributes:
        path: The file, as a string or a path. It is made absolute, and need not exist before `add`.

    Example:
        users = UsersFile("users.json")
        token = users.add("support", allowed_tools=["wiki__*"])
    """

    path: Path = attrs.field(converter=_absolute)

    def names(self) -> list[str]:
        """Return the names of the listed users who are not disabled.

        Raises:
            ConfigError: The file is missing or not valid.
        """
        return list(self._read().by_name)

    def add(
        self,
        name: str,
        *,
        allowed_tools: Sequence[str] | None = None,
        disallowed_tools: Sequence[str] = (),
    ) -> str:
        """Add a user with a new token. A file that does not exist is created with mode 600.

        Args:
            name: Up to 128 letters, digits, inner spaces and `. _ @ + -`.
            allowed_tools: Rules for the tools that the user gets, or None for all that are served.
            disallowed_tools: Rules for the tools that the user never gets.

        Returns:
            The token. The file gets only its hash, so the token cannot be shown again.

        Raises:
            ConfigError: The name is taken or not valid. Or the file is not valid, cannot be
                written, is being edited, or has comments that a rewrite would lose.
        """
        token = f"tmhu_{secrets.token_urlsafe(32)}"
        entry: dict[str, object] = {"token": hash_of(token)}
        if allowed_tools is not None:
            entry["allow"] = allowed_tools
        if disallowed_tools:
            entry["deny"] = disallowed_tools
        if name.startswith(_COMMENTS):
            raise ConfigError(f"{name!r} would be read as a comment; choose another name")
        with self._edit(required=False) as document:
            if name in document["users"]:
                raise ConfigError(f"{self.path} has a user named {name!r}; remove that one first")
            document["users"][name] = entry
        return token

    def remove(self, name: str) -> None:
        """Remove a user, and delete their sign-ins in the default token store.

        A running gateway refuses the user's next request, and ends their sessions, calls and
        servers. The names of the user's variables move to the file's `variables`, so that they stay
        personal. A user who could come back as one of the identity provider's `others` stays in the
        file as disabled. Tokens are not revoked at the servers that issued them.

        Args:
            name: The user's name in the file.

        Raises:
            ConfigError: There is no such user, or the file cannot be edited, as for `add`.
        """
        with self._edit(required=True) as document:
            keys = _parse(document, self.path).keys
            if (entry := document["users"].pop(name, None)) is None:
                meant = closest(name, document["users"])
                hint = f"; did you mean {meant!r}?" if meant else ""
                raise ConfigError(f"{self.path} has no user named {name!r}{hint}")
            # If no user set a variable any more, everybody would get the operator's value for it.
            if variables := {*(document.get("variables") or ()), *(entry.get("env") or ())}:
                document["variables"] = sorted(variables)
            # Without this entry, the user would get in again as one of the `others`.
            if "subject" in entry and "others" in document[_PROVIDER]:
                document["users"][name] = {"subject": entry["subject"], "disabled": True}
        if name in keys:
            shutil.rmtree(token_folder(default_token_dir(), keys[name]), ignore_errors=True)

    def _read(self) -> UserList:
        text = read_text(self.path, required=True)
        if not text.strip():  # An editor may be half way through saving it.
            raise ConfigError(f"{self.path} is empty. For no users, write {{}}.")
        return _parse(_wrapped(parse_document(text, str(self.path))), self.path)

    @contextlib.contextmanager
    def _edit(self, *, required: bool) -> Iterator[dict[str, Any]]:
        """Yield the document to change, then check it and write it back."""
        path = Path(os.path.realpath(self.path))
        try:
            with _only_editor(path):
                text = read_text(path, required=required)
                document = _wrapped(parse_document(text, str(self.path)))
                _parse(document, self.path)
                # Look for comments outside strings.
                if re.search(r"//|/\*", re.sub(r'"(?:\\.|[^"\\])*+"', "", text)):
                    raise ConfigError(
                        f"{self.path} has comments, which would be lost. Edit it by hand, or "
                        'write them as "//": "...".'
                    )
                document["users"] = document.get("users") or {}
                yield document
                _parse(document, self.path)
                document = {"version": FORMAT_VERSION} | _as_written(document)
                _replace(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")
        except OSError as error:
            raise ConfigError(f"Cannot write {self.path}: {error.strerror}.") from None


def _wrapped(document: FileObject) -> dict[str, Any]:
    """Return the document in its full form, if the file has only the map of names."""

    def is_user(value: object) -> bool:
        return isinstance(value, dict) and isinstance(value.get("token"), str)

    is_wrapped = any(key in document and not is_user(document[key]) for key in _TOP)
    return document if is_wrapped else {"users": document}


def _as_written(value: Any) -> Any:
    """Turn each float back into its original text, so that 1.10 is not rewritten as 1.1."""
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items()}
    # The parser's floats print as they were written.
    return str(value) if isinstance(value, float) else value


def _parse(document: Mapping[str, Any], path: Path) -> UserList:
    """Check a document in full, and index its users. Raises `ConfigError`."""
    fields = Fields(str(path), None)
    with _located(str(path)):
        if (version := document.get("version", FORMAT_VERSION)) not in (1, "1"):
            shown = version if isinstance(version, int) else "not known"
            raise BadEntry(f"its version is {shown}, and this release reads {FORMAT_VERSION}.")
        top = _table(fields, "the file", document, _TOP)
        variables = set(map(variable_name, fields.items("variables", top.get("variables"))))
        provider, others = _provider(fields, top.get(_PROVIDER))
        entries = _table(fields, "users", top.get("users"), None)
    by_name: dict[str, Identity] = {}
    by_hash: dict[str, str] = {}
    by_subject: dict[str, str] = {}
    keys: dict[str, str] = {}
    for name, written in entries.items():
        with _located(f"{path}, user {name[:200]!r}"):
            if not _NAME.fullmatch(name):
                raise BadEntry("a name has up to 128 letters, digits, inner spaces and . _ @ + -")
            entry = _table(fields, "it", written, ("token", "subject", "disabled", *_RIGHTS))
            user = _user(fields, name, entry)
            variables.update(user.env)
            digest = _hash(entry["token"]) if "token" in entry else None
            subject = fields.literal("subject", entry.get("subject", "")).strip() or None
            if not (digest or subject) or (subject and not provider):
                raise BadEntry(f'it needs a "token", or a "subject" and an "{_PROVIDER}".')
            for what, value, table in ("token", digest, by_hash), ("subject", subject, by_subject):
                if value and table.setdefault(value, name) != name:
                    raise BadEntry(f"it has the same {what} as {table[value]!r}.")
            issuer = subject and provider and provider.issuer
            keys[name] = json.dumps([name, digest, subject, issuer])
            if not fields.switch("disabled", entry.get("disabled", False)):
                by_name[name] = Identity(user, keys[name], subject)
    return UserList(
        by_name=by_name,
        by_hash=by_hash,
        by_subject=by_subject,
        keys=keys,
        variables=frozenset(variables).union(others.env if others else ()),
        provider=provider,
        others=others,
    )


@contextlib.contextmanager
def _located(where: str) -> Iterator[None]:
    """Put `where` in front of the message of an error in the block."""
    try:
        yield
    except (BadEntry, ConfigError) as error:
        raise ConfigError(f"{where}: {error}") from None


def _table(
    fields: Fields, what: str, value: object, known: Collection[str] | None
) -> dict[str, Any]:
    """Return an object without its comments. `known` lists the allowed keys, or is None for any.

    An unknown key is refused, since it may be a misspelt attempt to take rights away.
    """
    table = fields.table(what, value)
    if known and isinstance(value, dict) and value.get("allow", ()) is None:
        raise BadEntry("allow is null. For every tool leave it out, and for none write [].")
    table = {k: v for k, v in table.items() if not k.startswith(_COMMENTS)}
    for key in table:
        if known and key not in known:
            meant = closest(key, known)
            hint = f"Did you mean {meant!r}?" if meant else f"The fields are {', '.join(known)}."
            raise BadEntry(f"{key[:40]!r} is not a field. {hint}")
    return table


def _user(fields: Fields, name: str, entry: Mapping[str, Any]) -> GatewayUser:
    env = {
        env_name(key): _without_variables(f"env[{key!r}]", fields.literal(f"env[{key!r}]", value))
        for key, value in fields.table("env", entry.get("env")).items()
    }
    return GatewayUser(
        name,
        allowed_tools=fields.items("allow", entry["allow"]) if "allow" in entry else None,
        disallowed_tools=fields.items("deny", entry.get("deny")),
        env=env,
    )


def _without_variables(field: str, text: str) -> str:
    """Refuse `${VAR}`. Servers can read the gateway's environment, so it must hold no secrets."""
    if (result := expand(text, {})).names or result.editor:
        raise BadEntry(f"{field} has ${{...}}, and nothing is expanded here. Write the value.")
    return result.text


def _hash(token: object) -> str:
    """Return the hash of a `token` field, which may hold the token or already its hash."""
    if not (isinstance(token, str) and re.fullmatch("[!-~]+", token.strip())):
        raise BadEntry("token must be a string of ASCII with no spaces, and not empty.")
    if not (token := _without_variables("token", token.strip())).lower().startswith(HASHED):
        return hash_of(token)
    # The hash of a shell variable that was not set.
    if token.lower() in (hash_of(""), hash_of("\n")):
        raise BadEntry("token is the hash of an empty token.")
    if not re.fullmatch(f"{HASHED}[0-9a-f]{{64}}", token.lower()):
        raise BadEntry(f"token starts with {HASHED} but 64 hexadecimal digits do not follow.")
    return token.lower()


def _provider(fields: Fields, value: object) -> tuple[ProviderSettings | None, GatewayUser | None]:
    """Read `identityProvider`, and return its settings and the rights of its `others`."""
    if value is None:
        return None, None
    table = _table(fields, _PROVIDER, value, (*_PROVIDER_TEXTS, "scopes", "others"))
    texts = {
        k: _without_variables(k, fields.literal(k, table.get(k, "")).strip()) or None
        for k in _PROVIDER_TEXTS
    }
    for key, url in ("issuer", texts["issuer"] or ""), ("jwksUri", texts["jwksUri"]):
        if url is not None and not is_safe_url(url):
            raise BadEntry(f"{_PROVIDER}.{key} must be a URL that starts with https://.")
    scopes = tuple(fields.items("scopes", table.get("scopes")))
    if not all(isinstance(s, str) and re.fullmatch(r"[!#-\[\]-~]+", s) for s in scopes):
        raise BadEntry(f"{_PROVIDER}.scopes must list each scope as a string of its own.")
    settings = ProviderSettings(
        issuer=texts["issuer"] or "",
        audience=texts["audience"],
        jwks_uri=texts["jwksUri"],
        claim=texts["claim"] or "sub",
        scopes=scopes,
        client_id=texts["clientId"],
        client_secret=texts["clientSecret"],
    )
    if "others" not in table:
        return settings, None
    if not isinstance(table["others"], dict):
        raise BadEntry('others must be an object, such as {"allow": ["docs__*"]}.')
    return settings, _user(fields, "others", _table(fields, "others", table["others"], _RIGHTS))


@contextlib.contextmanager
def _only_editor(path: Path) -> Iterator[None]:
    """Hold a lock file. Of two concurrent edits, one could restore a user the other removed."""
    lock = path.with_name(f"{path.name}.editing")
    try:
        lock.touch(mode=0o600, exist_ok=False)
    except FileExistsError:
        problem = f"Another command is editing {path}. Try again. If none is, delete {lock}."
        raise ConfigError(problem) from None
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)


def _replace(path: Path, text: str) -> None:
    """Replace the file atomically, with the same mode and owner so that the gateway can read it."""
    with draft_of(path, text.encode(errors="backslashreplace")) as draft:
        if path.exists():
            os.chmod(draft, (old := path.stat()).st_mode & 0o777)
            if hasattr(os, "chown"):
                os.chown(draft, old.st_uid, old.st_gid)
        draft.replace(path)
