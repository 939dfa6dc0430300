"""The words of a command line, as layers: files, `@ file`, `--table @ file` and `--key value`."""

import json
import re
import tomllib
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from contracts.config.reading.layers import Layer, file_layer
from contracts.config.schema import Key, field_at, is_optional, kinds_of, table_in
from inflight_common.errors import ConfigError

COMMAND_LINE = "on the command line"
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def command_line_layers(words: Sequence[str]) -> list[Layer]:
    """The files in their order, and then the overrides, which win wherever they stand."""
    files, overrides, rest = [], [], deque(words)
    while rest:
        word = rest.popleft()
        if not word.startswith("--"):
            files.append(file_layer(_path(word, rest)))
            continue
        name, has_value, text = word[2:].partition("=")
        key = _key(name)
        if not has_value and rest and rest[0].startswith("@") and (rest[0] == "@" or _names_file(rest[0])):
            files.append(file_layer(_path(rest.popleft(), rest), key))
        elif not has_value and name.startswith("no-") and field_at(key) is None:
            key = _key(name.removeprefix("no-"))
            field = field_at(key)
            overrides.append(Layer(COMMAND_LINE, key, None if field and bool not in kinds_of(field) else False))
        else:
            overrides.append(Layer(COMMAND_LINE, key, _value(key, [text] if has_value else _take(key, word, rest))))
    return [*files, *overrides]


def _path(word: str, rest: deque[str]) -> Path:
    if word == "@" and not rest:
        raise ConfigError("a file must follow @, as in: @ rl.toml")
    word = rest.popleft() if word == "@" else word.removeprefix("@")
    if not _names_file(word) and (meant := re.fullmatch(r"(?:[-+\u2013\u2014]+|(?=.*=))([\w.-]+)(?:=.*)?", word)):
        raise ConfigError(f"an override starts with two dashes. Write: --{meant[1]} VALUE")
    return Path(word)


def _names_file(word: str) -> bool:
    return word.endswith((".toml", ".json"))


def _key(name: str) -> Key:
    """Dashes stand for underscores in our keys and in the names of `args`, but not in the tables within those."""
    key: list[str] = []
    for part in name.split("."):
        key.append(part if any(each.split("_")[-1] == "args" for each in key[:-1]) else part.replace("-", "_"))
    return tuple(key)


def _take(key: Key, flag: str, rest: deque[str]) -> list[str]:
    """The words that are a flag's value: none after a switch, and any number for a list."""
    field = field_at(key)
    kinds = kinds_of(field) if field else set()
    if not rest or rest[0].startswith("--") or rest[0] == "@":
        if field and bool not in kinds and not table_in(field.annotation):
            raise ConfigError(f"{flag} needs a value, as in: {flag} VALUE")
        return []
    if field and (bool in kinds or table_in(field.annotation)) and _names_file(rest[0]):
        return []
    taken = [rest.popleft()]
    while _is_list(kinds) and rest and not rest[0].startswith(("--", "@")) and not _names_file(rest[0]):
        taken.append(rest.popleft())
    return taken


def _value(key: Key, words: list[str]) -> Any:
    field = field_at(key)
    if not words:
        return {} if field and table_in(field.annotation) else True
    kinds, word = kinds_of(field) if field else set(), words[0]
    parsed = _parse(word)
    if parsed is None and (field is None or is_optional(field)):
        return None
    if _is_list(kinds) and not re.fullmatch(r"\d+|\+", str(key[-1])):
        return parsed if isinstance(parsed, list) and len(words) == 1 else words
    is_text = bool(kinds & {str, Path})  # `--output_dir 2024` names a folder
    return word if is_text and not isinstance(parsed, str) else parsed


def _is_list(kinds: set[Any]) -> bool:
    """Whose items may be given as words. A key that also takes a number needs brackets for its list."""
    return list in kinds and float not in kinds


def _parse(word: str) -> Any:
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    with suppress(ValueError, RecursionError):
        return json.loads(re.sub(r"^(-?)\.(?=\d+$)", r"\g<1>0.", word))
    if re.fullmatch(r"[-+]?(\d[\d_.]*|inf|nan)|[\[{'].*[]}']", word):  # not any TOML: a date stays text
        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {word}")["value"]
    return word
