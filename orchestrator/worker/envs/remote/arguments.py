"""Checks on the `args` of a built-in environment."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec

from inflight_common.errors import ConfigError

Url = Annotated[str, msgspec.Meta(pattern=r"^https?://[^/\s]+")]
ZmqAddress = Annotated[str, msgspec.Meta(pattern=r"^(tcp://\S+:\d+|ipc://\S+)$")]
HostPort = Annotated[str, msgspec.Meta(pattern=r"^[\w.-]+:\d{1,5}$")]
Count = Annotated[int, msgspec.Meta(ge=0)]


def exactly_one(**given: object) -> None:
    if sum(value is not None for value in given.values()) != 1:
        raise ConfigError(f"give exactly one of {', '.join(f'args.{name}' for name in given)}.")


def require(module: str, remedy: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"it needs {module}, which is not installed. {remedy}")


def read_rows(path: str | Path, required: str | None = None) -> list[dict[str, Any]]:
    """The objects of a JSONL file."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} can't be read as a UTF-8 JSONL file: {error}") from None
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}, is not JSON: {error}") from None
        if not isinstance(row, dict) or (required and required not in row):
            raise ConfigError(f"{path}, line {number}, is not an object{f' with {required}' if required else ''}.")
        rows.append(row)
    return rows
