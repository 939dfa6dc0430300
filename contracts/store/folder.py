"""The run folder as a config claims it: whose it is, its key, and the record of its starts."""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Self

from loguru import logger

from contracts.config import Config
from contracts.config.changes import Change, changed_keys
from contracts.store import files, rewinding
from contracts.store.layout import RunLayout
from contracts.store.lineages import Lineage
from contracts.store.quarantine import next_quarantine, quarantine
from contracts.store.starts import LoadedEnv, Role
from inflight_common.errors import ConfigError, DamagedFileError
from inflight_common.secrets import remember

# A folder may hold these before it is a run's: a replay starts from `batches`, and parts start in any order.
_NOT_FOREIGN = {"batches", "key", "logs", "evals", "processes", "trackers", "report.html", "lost+found"}
_KEY_BYTES = 32
_KEY = re.compile(rb"[\w-]{43}")


class RunFolder(RunLayout):
    @classmethod
    def open(cls, path: Path) -> Self:
        """An existing run, to read."""
        folder = cls(path)
        if not folder.lineages.file(0).is_file() and not folder.batches.path.is_dir():
            patterns = [(top, pattern) for top in (path, Path()) for pattern in ("*/run.json", "runs/*/run.json")]
            near = sorted({str(found.parent) for top, pattern in patterns for found in top.glob(pattern)})[:5]
            fix = f"Did you mean {' or '.join(near)}?" if near else "Give the output_dir of a run that has started."
            raise ConfigError(f"{path} is not a run folder. {fix}")
        return folder

    @classmethod
    def claim(cls, config: Config) -> Self:
        """The config's folder, made if it is new and mended if need be. Refuses another run's, or other files."""
        folder = cls(config.output_dir)
        try:
            folder._refuse_foreign_files()
            folder._make_key()
            folder.lineages.add(Lineage())
            folder.repair_records()
            folder._take_for(config)
        except OSError as error:
            raise ConfigError(
                f"can't write to {folder.path}: {error.strerror}. "
                "Set output_dir to a writable folder, on a file system that has hard links."
            ) from error
        rewinding.recover(folder)
        folder._refuse_too_few_steps(config)
        return folder

    @classmethod
    def check(cls, config: Config) -> Self | None:
        """Refuses what `claim` would, and writes nothing. Returns the folder if it holds a run to resume."""
        folder = cls(config.output_dir)
        if folder.path.is_dir():
            folder._refuse_foreign_files()
        if not folder.lineages.file(0).exists():
            return None
        with suppress(DamagedFileError):  # a start mends that
            folder._refuse_another_run(config)
            folder._refuse_too_few_steps(config)
            return folder if folder._is_taken() else None
        return None

    def key(self, config: Config) -> str:
        """What a server asks for before it loads weights."""
        return remember(os.environ.get(config.inference.api_key_env) or (self.path / "key").read_text().strip())

    def saved_config(self) -> Config:
        """The config that the run last worked with."""
        if not (start := self.starts.current()):
            raise ConfigError(f"{self.path} has no saved config. Give the output_dir of a run that has started.")
        return start.as_config()

    def record_config(
        self,
        config: Config,
        role: Role = "orchestrator",
        *,
        first_batch: int | None = None,
        environments: dict[str, LoadedEnv] | None = None,
    ) -> None:
        """Keep this start's config and packages beside the earlier ones. The part must hold its place by now."""
        rewinding.stop_if_rewound(self, starting=True)
        if (before := self.starts.newest(role)) and (changes := changed_keys(before.resolved, config)):
            level = "INFO" if role == "orchestrator" else "DEBUG"  # each part's log has it, and the terminal once
            logger.log(level, "resuming with changes: {}", "; ".join(map(str, changes)))
        self.starts.add(role, config, self.lineages.newest(), self.trained_step() + 1, first_batch, environments)

    def save_launch_file(self, text: str, suffix: str) -> Path:
        """A file that stays as it was when the run was started. It is named after its content."""
        path = self.path / "launch" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"
        files.commit_file(path, [text.encode()], mode=0o600)
        return path

    def repair_records(self) -> None:
        self.starts.repair()
        self.lineages.repair(start.lineage for start in self.starts.all())

    def _make_key(self) -> None:
        path, key = self.path / "key", secrets.token_urlsafe(_KEY_BYTES).encode()
        if not files.commit_file(path, [key], mode=0o600) and not _KEY.fullmatch(path.read_bytes().strip()):
            quarantine(self.path, [path], f"{path} is damaged. There is a new key, so restart any server.", leave=True)
            files.replace_file(path, [key], mode=0o600)

    def _refuse_foreign_files(self) -> None:
        names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
        foreign = sorted(name for name in names - _NOT_FOREIGN if not name.startswith("."))
        if foreign and not self.lineages.file(0).exists():
            raise ConfigError(
                f"{self.path} is not a run folder, and already holds {foreign[0]}. "
                "Set output_dir to a new or empty folder."
            )

    def _refuse_another_run(self, config: Config) -> None:
        saved = self.starts.current()
        changes = changed_keys(saved.resolved, config) if saved else []
        if config.trainer.algorithm.kl_weight and 0 < config.sft_steps < self.origin:
            raise ConfigError(
                f"the KL penalty's reference is the model of step {config.sft_steps}, where the warm-up ended, which "
                f"this fork of step {self.origin} lacks. Fork step {config.sft_steps}, or set kl_weight = 0."
            )
        if self._is_taken():
            self._refuse_other_phases(config)
            refused = [each for each in changes if each.is_harmful and not self._is_correction(each)]
        else:
            refused = [each for each in changes if self.origin and each.unfits_weights]
        if refused:
            forkable = not any(each.unfits_weights for each in refused)
            raise ConfigError(
                f"{self.path} holds another run: {'; '.join(map(str, refused))}. "
                "Set another output_dir, or restore the old values to resume it."
                + (" To go on from its weights with the new values, use `rl fork`." if forkable else "")
            )

    def _refuse_other_phases(self, config: Config) -> None:
        """The end of the supervised steps may move for as long as no step changes its kind."""
        old, new = self.rl_origin(), max(self.origin, config.sft_steps)
        reached = max(self.batches.newest(), self.trained_step())
        if old == new or (reached <= min(old, new) and not self.has_begun_rl()):
            return
        held = f"supervised steps up to step {min(old, reached)}" if old > self.origin else "no supervised steps"
        then = ", and has begun RL" if self.has_begun_rl() else ""
        raise ConfigError(
            f"{self.path} has {held}{then}, but this config has {config.sft_steps}. Restore [sft] and its steps, set "
            "another output_dir, or go on from its weights with `rl fork`."
        )

    def has_begun_rl(self) -> bool:
        begun = self.rl_origin()
        return max([self.trained_step(), *files.numbered(self.batches.path)]) > begun or (
            self.journal.exists() and self.metrics.last("eval") is not None
        )

    def _is_correction(self, change: Change) -> bool:
        """Of what has never worked: an environment that is in no batch, RL that is yet to follow the supervised steps,
        or the adapter before the first step."""
        if change.env:
            return not self.has_trained_on(change.env)
        if change.key.startswith("orchestrator."):
            return self.rl_origin() > self.origin and not self.has_begun_rl()
        return change.is_of_adapter and not self.trained_step() and not rewinding.is_in_use(self)

    def _take_for(self, config: Config) -> None:
        self._refuse_another_run(config)
        saved = self.starts.current()
        changes = changed_keys(saved.resolved, config) if saved else []
        moves_rl = self.rl_origin() != max(self.origin, config.sft_steps)
        awaits_rl = self.rl_origin() > self.origin and not self.has_begun_rl()
        if self._is_taken() and not awaits_rl:
            # The orchestrator records the rest once it has worked. By then the trainer may have made a step.
            changes = [each for each in changes if each.is_of_adapter]
        elif self.journal.exists() and (moves_rl or any(each.is_harmful for each in changes)):
            files.move(self.journal, next_quarantine(self.path, "false-start") / self.journal.name)
        if not saved or changes:
            self.starts.add("run", config, self.lineages.newest(), self.trained_step() + 1)

    def _is_taken(self) -> bool:
        """A start that failed before it had a batch or an evaluation leaves the folder free for a corrected config."""
        if max(self.trained_step(), self.lineages.newest().step) > self.origin or rewinding.is_in_use(self):
            return True
        return self.journal.exists() and bool(files.numbered(self.batches.path) or self.metrics.last("eval"))

    def _refuse_too_few_steps(self, config: Config) -> None:
        newest = self.lineages.newest()
        least = newest.step if newest.number else newest.step + 1
        if config.max_steps is not None and config.max_steps < least:
            raise ConfigError(
                f"{self.path} goes on from step {newest.step}, and max_steps is {config.max_steps}. "
                f"Steps are counted from the base model, so set max_steps above {newest.step}."
            )
