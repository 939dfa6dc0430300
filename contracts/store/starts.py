"""`config/N.json`: what the parts were started with. A start that is like the part's last one adds nothing."""

import platform
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from pydantic import ValidationError

from contracts.config import Config
from contracts.store import files
from contracts.store.checked_json import warn_once
from contracts.store.lineages import Lineage
from contracts.store.quarantine import quarantine
from inflight_common.errors import ConfigError, DamagedFileError

Role = Literal["run", "orchestrator", "trainer"]  # "run": whichever made the folder


class LoadedEnv(msgspec.Struct, omit_defaults=True):
    code: dict[str, str]  # a digest for each module
    examples: int = 0  # for training
    contents: str = ""  # a digest of those, whatever their order; empty if they were not read
    held_out: str = ""  # likewise, of the examples that it is evaluated on


class Start(msgspec.Struct, kw_only=True):
    role: Role
    time: float
    lineage: Lineage
    first_step: int  # the first that had not been trained by then
    config: dict[str, Any]  # the keys that were given
    resolved: dict[str, Any]  # all of them, with defaults and presets applied
    packages: dict[str, str]
    first_batch: int | None = None  # of an orchestrator: the first step that was not sealed
    environments: dict[str, LoadedEnv] = {}  # likewise
    sft_steps: int = 0

    @property
    def holds_from(self) -> int:
        return self.first_batch or self.first_step

    def as_config(self) -> Config:
        try:
            return Config.model_validate(self.config)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ConfigError(
                f"this release refuses the run's saved config ({'.'.join(map(str, problem['loc']))}: {problem['msg']})."
                f" Install inflight-rl {self.packages.get('inflight_rl', 'as it was then')} to work with it."
            ) from None


class Starts:
    def __init__(self, path: Path) -> None:
        self.path = path

    def all(self) -> list[Start]:
        """Oldest first."""
        found = []
        for path in self._files():
            try:
                found.append(files.read_record(path, Start))
            except DamagedFileError as error:
                warn_once(f"{error}. It is left out.")
        return found

    def newest(self, role: Role | None = None) -> Start | None:
        return next((start for start in reversed(self.all()) if role in (None, start.role)), None)

    def current(self) -> Start | None:
        """What the run is now. A trainer loads no environment, so its start does not show that a config works."""
        starts = self.all()
        if any(start.role == "orchestrator" for start in starts):
            starts = [start for start in starts if start.role != "trainer"]
        return starts[-1] if starts else None

    def add(
        self,
        role: Role,
        config: Config,
        lineage: Lineage,
        first_step: int,
        first_batch: int | None = None,
        environments: dict[str, LoadedEnv] | None = None,
    ) -> None:
        resolved = config.model_dump(mode="json")
        start = Start(
            role=role,
            time=time.time(),
            lineage=lineage,
            first_step=first_step,
            config=config.as_written(),
            resolved=resolved,
            packages=_packages(),
            first_batch=first_batch,
            environments=environments or {},
            sft_steps=config.sft_steps,
        )
        own, current = self.newest(role), self.current()
        alike = all(each and _settings(each) == _settings(start) for each in (own, current))
        if alike and own and own.environments == start.environments:
            return
        number = max(files.numbered(self.path, "", ".json"), default=0) + 1
        while not files.commit_record(self.path / f"{number}.json", start):
            number += 1  # another part is starting too

    def repair(self) -> None:
        for path in self._files():
            try:
                files.read_record(path, Start)
            except DamagedFileError as error:
                warning = f"{error}. The other records stand in for it, also in a replay of its steps."
                quarantine(self.path.parent, [path], warning)

    def _files(self) -> list[Path]:
        return [self.path / f"{number}.json" for number in files.numbered(self.path, "", ".json")]


def _settings(start: Start) -> tuple[object, ...]:
    return start.lineage.name, start.config, start.resolved, start.packages


def _packages() -> dict[str, str]:
    """From the names of their folders: `importlib.metadata` would read every one, which delays the first rollout."""
    found: dict[str, str] = {}
    for entry in sys.path:
        with suppress(OSError):
            for path in Path(entry).glob("*.dist-info"):
                name, _, version = path.stem.partition("-")
                found.setdefault(name.lower(), version)
    return {"python": platform.python_version(), **dict(sorted(found.items()))}
