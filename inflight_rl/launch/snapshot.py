"""`launch/` in the run folder: files that stay as they were when the run was started."""

import hashlib
from pathlib import Path

from contracts.config import Config
from contracts.store import files
from contracts.store.folder import RunFolder


class Snapshot:
    """A text, named after its content."""

    def __init__(self, folder: RunFolder, text: str, suffix: str) -> None:
        self.text = text
        self.path: Path = folder.path / "launch" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"

    def save(self) -> None:
        files.commit_file(self.path, [self.text.encode()], mode=0o600)


class ConfigSnapshot(Snapshot):
    """The config with its overrides, so that every part reads the same, even if the user's file is edited."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        super().__init__(folder, config.as_json(), ".json")
        self.arguments = [str(self.path)]
