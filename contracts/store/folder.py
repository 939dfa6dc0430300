"""The run folder's layout, and whose it is."""

import os
import secrets
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
from loguru import logger

from contracts.config import Config
from contracts.config.changes import changed_keys, is_harmful
from contracts.errors import ConfigError
from contracts.store import files
from contracts.store.batches import Batches
from contracts.store.metrics import Metrics
from contracts.store.processes import Processes
from contracts.store.weights import Weights

# A folder may hold these before it is a run's: a replay starts from `batches`, and parts start in any order.
_NOT_FOREIGN = {"batches", "run.json", "key", "logs", "evals", "processes", "lost+found"}


class RunInfo(msgspec.Struct):
    lineage: str


class SavedConfig(msgspec.Struct):
    config: dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.batches = Batches(self.path / "batches")
        self.weights = Weights(self.path / "weights")
        self.metrics = Metrics(self.path / "metrics")
        self.processes = Processes(self.path / "processes")
        self.checkpoints = self.path / "checkpoints"  # the trainer's, as step_N
        self.journal = self.path / "journal"  # the orchestrator's
        self.evals = self.path / "evals"
        self.logs = self.path / "logs"
        self._configs = self.path / "config"

    @classmethod
    def open(cls, path: Path) -> Self:
        """An existing run, to read."""
        folder = cls(path)
        if not (folder.path / "run.json").is_file() and not folder.batches.path.is_dir():
            raise ConfigError(f"{path} is not a run folder. Give the output_dir of a run that has started.")
        return folder

    @classmethod
    def claim(cls, config: Config) -> Self:
        """The config's folder, made if it is new. Refuses one that holds another run, or other files."""
        folder = cls(config.output_dir)
        try:
            folder._refuse_foreign_files()
            files.commit_file(folder.path / "key", [secrets.token_urlsafe(32).encode()], mode=0o600)
            files.commit_record(folder.path / "run.json", RunInfo(lineage=secrets.token_hex(4)))
            if not files.numbered(folder._configs, "", ".json"):
                folder._save_config(config, 1)
        except OSError as error:
            raise ConfigError(
                f"can't write to {folder.path}: {error.strerror}. "
                "Set output_dir to a writable folder, on a file system that has hard links."
            ) from None
        folder._refuse_other_run(config)
        return folder

    @cached_property
    def lineage(self) -> str:
        return files.read_record(self.path / "run.json", RunInfo).lineage

    def key(self, config: Config) -> str:
        """What a server asks for before it loads weights."""
        return os.environ.get(config.inference.api_key_env) or (self.path / "key").read_text().strip()

    def saved_config(self) -> Config:
        """The config that the run last started with."""
        return Config.model_validate(self._newest_config()[1])

    def record_config(self, config: Config) -> None:
        """Keep this start's config beside the earlier ones, if it differs."""
        number, saved = self._newest_config()
        if changes := changed_keys(saved, config):
            if self._has_work():
                logger.info("resuming with changes: {}", "; ".join(str(change) for change in changes))
            self._save_config(config, number + 1)

    def _newest_config(self) -> tuple[int, dict[str, Any]]:
        numbers = files.numbered(self._configs, "", ".json")
        if not numbers:
            raise ConfigError(f"{self.path} has no saved config. Give the output_dir of a run that has started.")
        return numbers[-1], files.read_record(self._configs / f"{numbers[-1]}.json", SavedConfig).config

    def _save_config(self, config: Config, number: int) -> None:
        # Private, because an environment's args may hold a token.
        files.commit_record(self._configs / f"{number}.json", SavedConfig(config.as_written()), mode=0o600)

    def _has_work(self) -> bool:
        return any(path.is_dir() and any(path.iterdir()) for path in (self.journal, self.weights.path))

    def _refuse_foreign_files(self) -> None:
        names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
        foreign = sorted(name for name in names - _NOT_FOREIGN if not name.startswith("."))
        if foreign and not (self.path / "run.json").exists():
            raise ConfigError(
                f"{self.path} is not a run folder, and already holds {foreign[0]}. "
                "Set output_dir to a new or empty folder."
            )

    def _refuse_other_run(self, config: Config) -> None:
        # A start that failed before it did anything leaves the folder free for the corrected config.
        if not self._has_work():
            return
        if harmful := [change for change in changed_keys(self._newest_config()[1], config) if is_harmful(change)]:
            raise ConfigError(
                f"{self.path} holds another run: {'; '.join(str(change) for change in harmful)}. "
                "Set another output_dir, or restore the old values to resume it."
            )
