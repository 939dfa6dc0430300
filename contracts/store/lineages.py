"""`run.json` and `rewinds/`: the run's lineages. Within one, a version number means one set of weights."""

import secrets
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from contracts.store import checked_json, files
from contracts.store.quarantine import quarantine
from inflight_common.errors import DamagedFileError


class Lineage(msgspec.Struct, kw_only=True):
    number: int = 0  # of rewinds before it
    name: str = msgspec.field(default_factory=lambda: secrets.token_hex(4))  # groups, weights and cache salts carry it
    step: int = 0  # the version that it starts from
    time: float = msgspec.field(default_factory=time.time)
    cause: str = "start"


class Lineages:
    def __init__(self, run: Path) -> None:
        self._run = run

    def file(self, number: int) -> Path:
        return self._run / "rewinds" / f"{number}.json" if number else self._run / "run.json"

    def read(self, number: int) -> Lineage:
        return files.read_record(self.file(number), Lineage)

    def add(self, lineage: Lineage) -> None:
        files.commit_record(self.file(lineage.number), lineage)

    def all(self) -> list[Lineage]:
        """Oldest first. A folder with nothing but batches has none."""
        return [self.read(number) for number in self._numbers() if self.file(number).exists()]

    def newest(self) -> Lineage:
        return self.read(self._numbers()[-1])

    def repair(self, copies: Iterable[Lineage]) -> None:
        """Replace each damaged record by its copy. Without one, a new name does no harm."""
        known = {each.number: each for each in copies}
        for number in self._numbers():
            try:
                self.read(number)
            except DamagedFileError as error:
                quarantine(self._run, [self.file(number)], f"{error}. It is written again.", leave=True)
                lineage = known.get(number) or Lineage(number=number, cause="its record was damaged")
                files.replace_file(self.file(number), [checked_json.document(lineage)])

    def _numbers(self) -> list[int]:
        return [0, *files.numbered(self._run / "rewinds", "", ".json")]
