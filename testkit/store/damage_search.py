"""Checks every file of a run's state against its checksum, and changes nothing."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec

from contracts.store import checked_json, checksums, files
from contracts.store.folder import RunFolder
from contracts.store.frames import FrameReader
from inflight_common.errors import DamagedFileError


class _AnyRecord(msgspec.Struct):
    pass


def damaged_files(folder: RunFolder) -> list[str]:
    """A message for each. The run should be stopped: a file that is being appended to may look torn."""
    found = []
    for check in _checks(folder):
        try:
            check()
        except DamagedFileError as error:
            found.append(str(error))
    return found


def _checks(folder: RunFolder) -> Iterator[Callable[[], object]]:
    def matching(*patterns: str) -> list[Path]:
        return sorted(path for pattern in patterns for path in folder.path.glob(pattern))

    for path in matching("run.json", "rewinds/*.json", "config/*.json"):
        yield partial(files.read_record, path, _AnyRecord)
    for path in matching("weights/step_*", "checkpoints/step_*"):
        yield partial(checksums.verify, path)
    for path in matching("metrics/*.jsonl", "evals/step_*.jsonl"):
        yield partial(_check_lines, path)
    for path in matching("journal/*.bin", "examples/*/*.bin", "batches/step_*/position.bin"):
        yield partial(_check_frames, path)
    batches = folder.batches
    for step in files.numbered(batches.path):
        yield partial(batches.verify, step, None if batches.is_sealed(step) else len(batches.chunks(step)))


def _check_lines(path: Path) -> None:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            checked_json.decode(line, _AnyRecord, f"line {number} of {path}")


def _check_frames(path: Path) -> None:
    with FrameReader(path, appended_to=True) as reader:
        while not reader.ended:
            reader.read()
