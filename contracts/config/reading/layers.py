"""Merges layers of values, and remembers which layer gave each key."""

import datetime
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from contracts.config.reading.toml import line_of, parse_toml
from contracts.config.schema import Key, dotted, field_at, holds, is_optional
from inflight_common.errors import ConfigError
from inflight_common.text import decode

MOST_FILE_BYTES = 2**20
MOST_NESTING = 32
_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")


@dataclass(frozen=True)
class Layer:
    origin: str  # a file's path, or words such as "on the command line"
    key: Key  # where its value goes
    value: Any
    toml: str | None = None

    def place(self, key: Key) -> str:
        inner = key[len(self.key) :]
        return f"{self.origin}:{line_of(inner, self.toml)}" if self.toml and inner else self.origin


def file_layer(path: Path, key: Key = ()) -> Layer:
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise ConfigError(f"{path} holds data, and is no config. Write a config that trains on it: rl init {path}")
    if path.suffix.lower() in (".yaml", ".yml"):
        raise ConfigError(f"{path}: a config is TOML, not YAML. `rl init` writes one to start from.")
    if os.path.isdir(path):  # noqa: PTH112, since Path.is_dir raises for a name that is too long
        raise ConfigError(f"{path} is a folder. Give a config file, such as rl.toml; its output_dir names the run.")
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return Layer(str(path), key, *parse_toml(text, path, key))
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} is no config, which is one object. To train on it as data: rl init {path}")
    return Layer(str(path), key, values)


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except FileNotFoundError:
        here = ", ".join(sorted(each.name for each in Path().glob("*.toml") if each.name != "pyproject.toml")[:5])
        fix = f"This folder has {here}." if here else "Change to its folder, or write a config with `rl init`."
        raise ConfigError(f"there is no file {path.absolute()}. {fix}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"can't read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(data) > MOST_FILE_BYTES:
        raise ConfigError(f"{path} is over {MOST_FILE_BYTES >> 20} MiB. Keep data in a file that the config names.")
    return decode(data, path)


class Merged:
    """Later layers win. Tables merge, and anything else, lists too, is replaced."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._layers: list[Layer] = []

    def add(self, layer: Layer) -> None:
        value = _plain(layer.value, layer.key, layer)
        table: Any = self.values
        key: Key = ()
        for part in layer.key:
            if key:
                if table[key[-1]] is None:
                    table[key[-1]] = [] if part in ("0", "+") else {}
                table = table[key[-1]]
            key = (*key, _make_room(table, str(part), key, layer))
        if key:
            table[key[-1]] = _merged(table[key[-1]], value)
        else:
            self.values = _merged(self.values, value)
        self._layers.append(replace(layer, key=key, value=value))

    def place(self, key: Key) -> str:
        """Where a key was last given or, for one that is missing, the table around it."""
        while not holds(self.values, key):
            key = key[:-1]
        for layer in reversed(self._layers) if key else self._layers:
            shared = min(len(key), len(layer.key))
            if key[:shared] == layer.key[:shared] and holds(layer.value, key[shared:]):
                return layer.place(key)
        return "in the config"


def _make_room(table: Any, name: str, parent: Key, layer: Layer) -> str | int:
    """The subscript for a part of a dotted key. In a list, "+" and the position past the end add an item."""
    if isinstance(table, dict):
        table.setdefault(name, None)
        return name
    where = f"{layer.origin}: {dotted(layer.key)}"
    if not isinstance(table, list):
        raise ConfigError(f'{where}: {dotted(parent)} is a value, and has no key "{name}". Check the key.')
    if name != "+" and not (re.fullmatch("[0-9]{1,9}", name) and int(name) <= len(table)):
        raise ConfigError(
            f'{where}: "{name}" must be a position, from 0, in a list of {len(table)}, as in {dotted(parent)}.0'
        )
    position = len(table) if name == "+" else int(name)
    if position == len(table):
        table.append(None)
    return position


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return json.loads(json.dumps(new))  # a copy, so that the layer still shows what it gave
    return {**old, **{name: _merged(old.get(name), value) for name, value in new.items()}}


def _plain(value: Any, key: Key, layer: Layer) -> Any:
    """The value as data that JSON holds, which is how it reaches the run's other processes."""
    if len(key) > MOST_NESTING:
        raise ConfigError(f"{layer.origin}: {dotted(key[:4])} is nested over {MOST_NESTING} deep. Flatten it.")
    problem = None
    match value:
        case Mapping():
            if all(isinstance(name, str) and _is_text(name) for name in value):
                return {name: _plain(inner, (*key, name), layer) for name, inner in value.items()}
            problem = "has a key that is not text. Correct it"
        case list() | tuple():
            return [_plain(inner, (*key, position), layer) for position, inner in enumerate(value)]
        case os.PathLike() | datetime.date() | datetime.time():
            return _plain(str(value), key, layer)
        case "None" if is_optional(field_at(key)):  # TOML has no other way to unset what an earlier layer gave
            return None
        case str():
            problem = None if _is_text(value) else "holds a character that is not text. Remove it"
        case int() if abs(value) >= 2**63:
            problem = "is too large. Lower it"
        case float() if not math.isfinite(value):
            problem = "should be a finite number"
        case int() | float() | None:
            pass
        case _:
            problem = f"is a {type(value).__name__}. Give text, a number, a list or a dict"
    if problem or not _is_text(dotted(key)):
        raise ConfigError(f"{layer.place(key)}: {dotted(key)} {problem or 'is not a key. Correct it'}.")
    return value


def _is_text(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)
