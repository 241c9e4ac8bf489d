"""This module checks the type of each field of an entry, and expands the variables in it.

Every problem is a `BadEntry` whose message names the field.
"""

import logging
import os
import re
import sys
from collections.abc import Collection, Container, Mapping
from typing import Any

import attrs

from ..._values import (
    SWITCHES,
    closest,
    is_list,
    is_number,
    is_os_text,
    looks_random,
    looks_secret,
    url_path,
)
from ..settings import GATEWAY_TOKEN, is_host_credential
from . import user_values
from .expand import expand, foreign_references
from .files import COMMENT_MARKS, repeated

logger = logging.getLogger("trio_mcp_host")

# Keys of other hosts that are ignored with no warning, since the user would not miss them.
_HARMLESS = frozenset(
    "alwaysAllow autoApprove codemode comment created description dev gallery icon id name note "
    "pkce_enabled required source supports_parallel_tool_calls title trust updated version "
    "auto_approve_tool_changes reconnect_on_use skip_quarantine source_registry_id "
    "source_registry_provenance".split()
)
# Real keys of other hosts that would otherwise be reported as misspellings of ours.
_FOREIGN = frozenset({"auth", "authorizationUrl", "shared", "timeoutMs"})
# Likely mistakes that are too far from our key for a spelling check to find.
_OTHER_WORDS = {"arguments": "args", "cmd": "command", "uri": "url"}


class BadEntry(Exception):
    """An entry is wrong. The message names fields, and never shows a value that may be secret."""


def unset_variable(complaint: str) -> BadEntry:
    """The error for a variable that is not set: `complaint`, followed by the ways to fix it."""
    return BadEntry(
        f"{complaint}. Set it, or give a default as in ${{NAME:-default}}. "
        "If it is the program's own text, as in a script, double the dollar sign: $${NAME}."
    )


def as_number(value: object) -> Any:
    """Convert a number that was written in quotes. Any other value is returned as it is."""
    is_quoted = isinstance(value, str) and re.fullmatch(r"[0-9]{1,30}(\.[0-9]{1,9})?", value)
    return float(str(value)) if is_quoted else value


def put(table: dict[str, Any], ours: str, value: object, theirs: str) -> None:
    """Set the key `ours` to a `value` that came from another host's key, `theirs`.

    Raises:
        BadEntry: `ours` already has a different value.
    """
    if table.setdefault(ours, value) != value:
        raise BadEntry(f"{theirs} and {ours} mean the same, and differ. Keep one.")


def rename(table: dict[str, Any], aliases: Mapping[str, str]) -> None:
    """Replace other hosts' keys with ours. `aliases` maps theirs to ours."""
    for theirs, ours in aliases.items():
        if theirs in table:
            put(table, ours, table.pop(theirs), theirs)


@attrs.frozen(eq=False, repr=False)
class Fields:
    """A reader for the fields of one entry, which also records the variables that they use.

    Most methods take a field's name, for messages, and its value as written. They return the value
    as the type that they are named for, or raise `BadEntry`.

    Attributes:
        where: The file and the server, to put before a message.
        variables: The values for `${VAR}`. None for an entry from code, where nothing is expanded.
        secrets: Collects the expanded values that must be masked in errors and logs.
        variables_used: Collects the names of the variables that were looked up.
        env_file: Collects the variables of the entry's `envFile`.
        user_variables: The variables that each user of a gateway sets. `user_values.py` limits
            where they may be used.
    """

    where: str
    variables: Mapping[str, str] | None
    secrets: list[str] = attrs.field(factory=list)
    variables_used: list[str] = attrs.field(factory=list)
    env_file: dict[str, str] = attrs.field(factory=dict)
    user_variables: frozenset[str] = frozenset()

    @property
    def from_code(self) -> bool:
        return self.variables is None

    def warn(self, message: str) -> None:
        logger.warning("%s: %s", self.where, message)

    def check_keys(
        self, table: Mapping[str, Any], known: Collection[str], prefix: str = ""
    ) -> None:
        """Refuse a key that is probably a misspelling, and warn of any other unknown key."""
        for key in table:
            if key in known or key in _HARMLESS or key.startswith(COMMENT_MARKS):
                continue
            meant = _OTHER_WORDS.get(key) or closest(key, known)
            if meant in known and meant not in table and key not in _FOREIGN:
                raise BadEntry(f"{prefix + key!r} is not a field. Did you mean {meant!r}?")
            self.warn(f"{prefix + key!r} is not a field that this host knows, and is ignored.")

    def table(self, field: str, value: object) -> dict[str, Any]:
        """A copy of an object. Null values are dropped, as they mean the same as no key."""
        if value is None or value == []:
            return {}
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise BadEntry(f'{field} must be an object, such as {{"name": "value"}}.')
        if twice := [key for key in repeated(value) if not key.startswith(("//", "_comment"))]:
            raise BadEntry(f"{field} has {min(twice)!r} twice. Keep one.")
        return {key: item for key, item in value.items() if item is not None}

    def items(self, field: str, value: object) -> list[Any]:
        if value is not None and not is_list(value):
            raise BadEntry(f'{field} must be a list, such as ["one", "two"].')
        return list(value or ())

    def extend(self, entry: dict[str, Any], theirs: str, ours: str) -> None:
        """Move the items of another host's list to the end of our list of the same meaning."""
        if theirs in entry:
            entry[ours] = self.items(ours, entry.get(ours)) + self.items(theirs, entry.pop(theirs))

    def switch(self, field: str, value: object) -> bool:
        if not isinstance(value, str | int) or str(value).lower() not in SWITCHES:
            raise BadEntry(f"{field} must be true or false.")
        return SWITCHES[str(value).lower()]

    def literal(self, field: str, value: object) -> str:
        """A string, with nothing expanded. A number or a boolean is given as JSON spells it."""
        if isinstance(value, bool):
            return str(value).lower()
        if is_number(value):
            return str(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str):
            raise BadEntry(f"{field} must be a string.")
        if "\0" in value:
            raise BadEntry(f"{field} has a NUL in it.")
        if not is_os_text(value):
            raise BadEntry(
                f"{field} has a character that this system's encoding, "
                f"{sys.getfilesystemencoding()}, cannot hold."
            )
        return value

    def text(self, field: str, value: object, *, sent: bool = False) -> str:
        """A string with its variables expanded. All must be set. See `expand_partly` for `sent`."""
        text, unset = self.expand_partly(field, value, sent=sent)
        if unset:
            raise unset_variable(unset)
        return text

    def expand_partly(
        self,
        field: str,
        value: object,
        *,
        sent: bool = False,
        script: bool = False,
        code: bool = False,
        own: Container[str] = (),
    ) -> tuple[str, str | None]:
        """Expand the variables that are set, and leave the references to the others.

        Args:
            field: The field's name, for messages.
            value: The field's value, as written.
            sent: The text is sent to a remote server, so it may not use a model key or the
                gateway's token.
            script: A shell will read the text, so references such as `$VAR` get no warning.
            code: An interpreter or a remote shell will run the text. Like a script, it may not use
                a gateway user's variable.
            own: The variables that the entry sets for its program. A reference to one of them may
                stay, since programs such as `mcp-remote` expand their own arguments.

        Returns:
            The text, and a complaint about the first unset variable or else None.
        """
        text = self.literal(field, value)
        if self.variables is None:
            return text, None
        if found := re.search(r"((?<!\$)\{file|\$\{keyring):[^{}]+\}", text):
            raise BadEntry(
                f"{field} uses {found[1]}:...}}, which this host does not read. "
                "Put the value in an environment variable and write ${NAME}."
            )
        for written, name in () if script else foreign_references(text):
            # Text such as `$ABC` may really be part of a password, so the warning quotes it only if
            # it is clearly a variable's name.
            if name not in self.variables and not looks_secret(name):
                written, name = written.replace(name, "NAME"), "NAME"
            self.warn(f"{field} has {written}, which stays as it is. Write ${{{name}}}.")
        variables = self.variables
        if self.user_variables:
            try:
                variables = user_values.for_field(
                    field, text, variables, self.user_variables, script=script or code
                )
            except user_values.Misplaced as error:
                raise BadEntry(f"{field} {error}") from None
        result = expand(text, variables)
        if result.editor:
            raise BadEntry(
                f"{field} uses {'${' + result.editor[0] + '}'!r}, which only an editor can fill "
                "in. Put the value in an environment variable and write ${NAME}."
            )
        self.variables_used.extend(result.names)
        for name in result.names:
            held = self.variables.get(name, "")
            if sent and is_host_credential(name, held):
                what = "the gateway's token" if name == GATEWAY_TOKEN else "a model key"
                raise BadEntry(
                    f"{field} uses {name}, {what}, which is never sent to a server. "
                    "Give the server a credential of its own, in a variable of another name."
                )
            if held and (looks_secret(name) or is_host_credential(name, held)):
                self.secrets.append(held)
            if path := url_path(result.text):
                # Some services put an API key in the URL's path. The variable may hold the key
                # alone, a part of the path, or the whole URL.
                parts = (held, *re.split(r"[/?#]", held))
                self.secrets.extend(part for part in parts if part in path and looks_random(part))
        for name in result.unset:
            if name not in own:
                return result.text, f"{field} uses the variable {name}, which is not set"
            if not script:
                self.warn(f"{field} keeps the text ${{{name}}}, for the program to expand.")
        return result.text, None
