"""This module parses the text of a `SKILL.md`: its front matter, and the instructions after it.

These fields of the front matter are read, and the others are ignored:

- `name` is a second name for the skill, beside its folder's.
- `description` and `when_to_use` are what the model is told before it loads the skill.
- `disable-model-invocation` withholds the skill.
- `disallowed-tools` and `hooks` are not followed. So if they name a tool that an agent can have
  here, the skill is left out.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from ..._protocol.skills import MAX_FRONT_MATTER

MAX_DESCRIPTION = 1536  # Characters, as in Claude Code.
# Placeholders past these two limits stay as text.
MAX_PLACEHOLDERS = 100
# The characters that are searched. A regular expression holds the GIL, even in a thread.
MAX_FILLED = 250_000

_OPENING = re.compile(r"\s*---[^\S\n]*\n")
_CLOSING = re.compile(r"^---[^\S\n]*$", re.MULTILINE)
# Front matter that something precedes. Reading it as instructions would ignore its restrictions.
_LATE_OPENING = re.compile(r"^---[^\S\n]*\n(name|description|disable-[\w-]+):", re.MULTILINE)
_FIELD = re.compile(r"""^["']?([\w-]+)["']?[^\S\n]*:""", re.MULTILINE)
# `$ARGUMENTS[0]`, `$0` or `$ARGUMENTS`, but not a price such as `$1.50` or `$20`.
_PLACEHOLDER = re.compile(r"(?<!\\)\$(?:ARGUMENTS\[(\d{1,3})\]|(\d)(?![.,]?\d)|ARGUMENTS\b)")
_OUR_TOOLS = re.compile(r"mcp__|\bWeb(Search|Fetch)\b")


def split(text: str) -> tuple[str, str]:
    """The front matter, which may be absent, and the instructions. Raises `ValueError`."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not (opening := _OPENING.match(text)):
        if _LATE_OPENING.search(text, 0, MAX_FRONT_MATTER):
            raise ValueError("there is text above its front matter, which must come first")
        return "", text.strip()
    if not (closing := _CLOSING.search(text, opening.end(), MAX_FRONT_MATTER)):
        limit = MAX_FRONT_MATTER >> 10
        raise ValueError(f"its front matter does not end in a line of ---, within {limit} KiB")
    return text[opening.end() : closing.start()], text[closing.end() :].strip()


def read_fields(front_matter: str) -> dict[str, Any]:
    """The fields of the front matter, with every scalar as a string. Raises `ValueError`.

    Many real skills are not valid YAML, because of a value such as `Use when: asked` or `[file]
    [line]`. Then each field is parsed alone, and a value that YAML refuses is taken as it is
    written.
    """
    if not front_matter.strip():
        return {}
    if (whole := _as_yaml(front_matter)) is not None:
        return whole
    before, *rest = _FIELD.split(front_matter)
    if not rest or any(line.strip()[:1] not in ("", "#") for line in before.split("\n")):
        raise ValueError("its front matter is not YAML, with a `key: value` on each line")
    fields = {}
    for key, value in zip(rest[::2], rest[1::2], strict=True):
        if re.search(r"disable[-_]model[-_]invocation\W{0,9}:", value, re.IGNORECASE):
            raise ValueError("its disable-model-invocation does not start a line")
        fields[key] = (_as_yaml(f"key: {value}") or {}).get("key", value.strip())
    return fields


def _as_yaml(text: str) -> dict[str, Any] | None:
    """The mapping that `text` holds, or `None` if it is not a YAML mapping."""
    import yaml

    with contextlib.suppress(yaml.YAMLError, RecursionError):
        if isinstance(value := yaml.load(text, yaml.BaseLoader), dict):
            if any(isinstance(e, yaml.AliasEvent) for e in yaml.parse(text, yaml.BaseLoader)):
                # With aliases, a few lines can expand to gigabytes. So each value that is not a
                # string is replaced by the source text, which can still be searched for tools.
                return {key: item if isinstance(item, str) else text for key, item in value.items()}
            return value
    return None


def description(fields: Mapping[str, Any], instructions: str = "") -> str:
    """The skill's description on one line. It defaults to the instructions' first line."""
    parts = [fields.get("description") or instructions.partition("\n")[0].lstrip("# ")]
    parts.append(fields.get("when_to_use") or "")
    texts = (part if isinstance(part, str) else json.dumps(part) for part in parts)
    line = " ".join(" ".join(text[: 4 * MAX_DESCRIPTION] for text in texts).split())
    return line[:MAX_DESCRIPTION].encode(errors="replace").decode()


def is_for_models(fields: Mapping[str, Any]) -> bool:
    """Whether a model may load the skill, which `disable-model-invocation` forbids.

    Raises `ValueError` if the skill restricts tools, since the restriction would not be followed.
    """
    for key, value in fields.items():
        meant = re.sub(r"[-_\s]", "", key).lower()
        if meant == "disablemodelinvocation":
            if str(value).lower() not in ("false", "no", "off", "0"):
                return False
        elif meant in ("disallowedtools", "hooks") and _OUR_TOOLS.search(str(value)):
            raise ValueError(f"its {key!r} guards tools, which only the agent's options can do")
    return True


def filled_in(instructions: str, arguments: str) -> str:
    """The instructions with Claude Code's placeholders replaced.

    `${CLAUDE_SKILL_DIR}` becomes `.`, `$ARGUMENTS` all the arguments, and `$ARGUMENTS[0]` or `$0`
    one word of them. If no placeholder takes the arguments, they are added at the end.
    """
    instructions = instructions.replace("${CLAUDE_SKILL_DIR}", ".")
    words = [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', arguments)]

    def value(found: re.Match[str]) -> str:
        if (index := found[1] or found[2]) is None:
            return arguments
        return str(words[int(index)]) if int(index) < len(words) else found[0]

    start, rest = instructions[:MAX_FILLED], instructions[MAX_FILLED:]
    filled = _PLACEHOLDER.sub(value, start, MAX_PLACEHOLDERS) + rest
    return f"{filled}\n\nARGUMENTS: {arguments}" if words and filled == instructions else filled
