"""`checksums.json`: the size and XXH3 hash of every file of published weights or of a checkpoint."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

from contracts.store import checked_json, files
from inflight_common.errors import DamagedFileError

NAME = "checksums.json"


class Checksum(msgspec.Struct):
    bytes: int
    xxh3: str


class _Record(msgspec.Struct):
    files: dict[str, Checksum]


def settle(path: Path) -> Checksum:
    """Sync a file that was just written, and hash it from the page cache while the disk is busy."""
    with ThreadPoolExecutor(1, "sync") as thread:
        synced = thread.submit(files.sync, path)
        checksum = of_file(path)
        synced.result()
    return checksum


def record(staged: Path, known: Mapping[str, Checksum] | None = None) -> None:
    """The last write to a staged folder. Files that are not `known`, by their names in it, are read."""
    found = dict(known or {})
    for path in staged.rglob("*"):
        if (name := path.relative_to(staged).as_posix()) not in found and path.is_file():
            found[name] = of_file(path)
    (staged / NAME).write_bytes(checked_json.document(_Record(dict(sorted(found.items())))))


def recorded(folder: Path) -> dict[str, Checksum]:
    return files.read_record(folder / NAME, _Record).files


def verify(folder: Path, part: int = 0, parts: int = 1) -> None:
    """Raise `DamagedFileError` unless the files are as they were written. Ranks may take a part each."""
    for name, expected in list(recorded(folder).items())[part::parts]:
        verify_file(folder / name, expected)


def verify_file(path: Path, expected: Checksum) -> None:
    with files.expected(path):
        if (size := path.stat().st_size) != expected.bytes:
            raise DamagedFileError(f"{path} is damaged: it has {size} bytes, not {expected.bytes}")
        if of_file(path) != expected:
            raise DamagedFileError(f"{path} is damaged: it fails its checksum")


def is_intact(folder: Path) -> bool:
    try:
        verify(folder)
    except DamagedFileError:
        return False
    return True


def of_bytes(content: memoryview) -> Checksum:
    return Checksum(content.nbytes, xxhash.xxh3_64_hexdigest(content))


def of_file(path: Path) -> Checksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_64)
        return Checksum(file.tell(), digest.hexdigest())
