"""Durable, atomic writes, and versioned JSON records. Every write to the run folder goes through here."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from contracts.errors import ConfigError, DamagedFileError

FORMAT = 1
_STAGING = ".staging-"
_GONE = (errno.ENOENT, errno.ESTALE)  # the second is what NFS says once another host has deleted it

T = TypeVar("T")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def staging_path(path: Path) -> Path:
    """A name beside `path` that readers pass over."""
    return path.with_name(f"{_STAGING}{path.name}-{uuid.uuid4().hex[:8]}")


def commit_file(path: Path, parts: Iterable[bytes], *, mode: int = 0o666) -> bool:
    """Make `path` appear whole. Returns False, changing nothing, if it is already there."""
    make_folder(path.parent)
    staged = staging_path(path)
    try:
        with os.fdopen(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.link(staged, path)  # unlike a rename, it never overwrites
    except FileExistsError:
        return staged.stat().st_nlink > 1  # NFS says this of a link that it made, if it was asked twice
    finally:
        staged.unlink(missing_ok=True)
    sync(path.parent)
    return True


def commit_folder(staged: Path, path: Path) -> None:
    """Make a folder that was filled at `staging_path(path)` appear whole."""
    for entry in [*staged.rglob("*"), staged]:
        sync(entry)
    staged.rename(path)
    sync(path.parent)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` if the block ends well."""
    staged = staging_path(path)
    make_folder(staged)
    try:
        yield staged
        commit_folder(staged, path)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Make a folder vanish whole, so that a crash can't leave half of it under its name."""
    doomed = staging_path(path)
    path.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def clear_staging(folder: Path) -> None:
    """Remove what a crash left unfinished. Only the folder's one writer may call this."""
    for entry in folder.glob(f"{_STAGING}*"):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)


def appeared(path: Path) -> bool:
    """Whether another process, perhaps on another host, has committed `path`."""
    try:
        # NFS remembers for up to a minute that a name was missing. Opening the folder makes it ask again.
        os.close(os.open(path.parent, os.O_RDONLY))
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return appeared(path.parent) and path.exists()
    return path.exists()


def numbered(folder: Path, prefix: str = "step_", suffix: str = "") -> list[int]:
    """The N of each entry named `{prefix}N{suffix}`, in rising order."""
    pattern = re.compile(f"{re.escape(prefix)}([0-9]+){re.escape(suffix)}")
    try:
        matches = [pattern.fullmatch(entry.name) for entry in folder.iterdir()]
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return numbered(folder, prefix, suffix) if error.errno == errno.ENOENT and appeared(folder) else []
    return sorted(int(match[1]) for match in matches if match)


def check_format(path: Path, found: int) -> None:
    if found > FORMAT:
        raise ConfigError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade inflight-rl.")


class _Versioned(msgspec.Struct):
    format: int


def commit_record(path: Path, record: msgspec.Struct, *, mode: int = 0o666) -> bool:
    fields = {"format": FORMAT, **msgspec.to_builtins(record)}
    return commit_file(path, [msgspec.json.format(msgspec.json.encode(fields)), b"\n"], mode=mode)


def read_record(path: Path, kind: type[T]) -> T:
    data = path.read_bytes()
    try:
        check_format(path, msgspec.json.decode(data, type=_Versioned).format)
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None
