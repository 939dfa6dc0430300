"""`launch/` in the run folder: files that stay as they were when the run was started."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from contracts.config import Config
from contracts.store import files
from contracts.store.folder import RunFolder


class Snapshot:
    """A text, named after its content."""

    def __init__(self, folder: RunFolder, text: str, suffix: str) -> None:
        self.text = text
        self.path: Path = folder.path / "launch" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"

    def save(self) -> None:
        files.commit_file(self.path, [self.text.encode()], mode=0o600)  # an environment's args may hold a token


class ConfigSnapshot(Snapshot):
    """The config with its overrides, so that every part reads the same, even if the user's file is edited."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        values = config.as_written()
        nulls = [f"--{key}=null" for key in _take_nulls(values)]  # TOML has no way to write them
        super().__init__(folder, tomli_w.dumps(values), ".toml")
        self.arguments = [str(self.path), *nulls]


def _take_nulls(values: Any, prefix: str = "") -> Iterator[str]:
    """Blank each None in nested tables and lists, and yield its key."""
    if not isinstance(values, dict | list):
        return
    for name, value in list(values.items() if isinstance(values, dict) else enumerate(values)):
        if value is None:
            values[name] = ""
            yield f"{prefix}{name}"
        yield from _take_nulls(value, f"{prefix}{name}.")
