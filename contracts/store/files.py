"""Durable, atomic changes to files. Every change to a run's state goes through here."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from contracts.store import checked_json
from inflight_common.errors import DamagedFileError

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
    if path.exists():  # so that a full disk is no obstacle
        return False
    with _staged_file(path, parts, mode) as staged:
        try:
            os.link(staged, path)  # unlike a rename, it never overwrites
        except FileExistsError:
            if staged.stat().st_nlink == 1:  # NFS says the same of a link that it made, if it was asked twice
                return False
    sync(path.parent)
    return True


def replace_file(path: Path, parts: Iterable[bytes], *, mode: int = 0o666) -> None:
    """For mending and for going back, once the old file has a link elsewhere."""
    with _staged_file(path, parts, mode) as staged:
        staged.replace(path)
    sync(path.parent)


def append(path: Path, parts: Iterable[bytes]) -> None:
    """Only a crash leaves a torn end: a write that fails is taken back."""
    commit_file(path, [])
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    size = os.fstat(descriptor).st_size
    try:
        _write(descriptor, parts)
    except OSError:
        with suppress(OSError):
            os.ftruncate(descriptor, size)
        raise
    finally:
        os.close(descriptor)


def commit_record(path: Path, record: msgspec.Struct, *, mode: int = 0o666) -> bool:
    return commit_file(path, [checked_json.document(record)], mode=mode)


def read_record(path: Path, kind: type[T], newest_format: int = checked_json.FORMAT) -> T:
    with expected(path):
        return checked_json.decode(path.read_bytes(), kind, path, newest_format)


@contextmanager
def expected(path: Path) -> Iterator[None]:
    """For reading what must be there."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise DamagedFileError(f"{path} is missing") from None


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears whole as `path` if the block ends well."""
    staged = staging_path(path)
    make_folder(path.parent)
    staged.mkdir()
    try:
        yield staged
        for entry in [*staged.rglob("*"), staged]:
            sync(entry)
        staged.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def link(source: Path, path: Path) -> None:
    """Give a file a second name, unless that is taken. Across file systems it is copied."""
    make_folder(path.parent)
    try:
        os.link(source, path)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM):
            raise
        with source.open("rb") as file:
            commit_file(path, iter(lambda: file.read(2**24), b""))
    sync(path.parent)


def move(source: Path, path: Path) -> None:
    make_folder(path.parent)
    source.rename(path)
    sync(path.parent)
    sync(source.parent)


def remove_folder(path: Path) -> None:
    """Make a folder vanish whole, so that a crash can't leave half of it under its name."""
    doomed = staging_path(path)
    path.rename(doomed)
    sync(path.parent)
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
    pattern = re.compile(f"{re.escape(prefix)}(0|[1-9][0-9]*){re.escape(suffix)}")
    try:
        matches = [pattern.fullmatch(name) for name in os.listdir(folder)]  # noqa: PTH208 - several times quicker
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return numbered(folder, prefix, suffix) if error.errno == errno.ENOENT and appeared(folder) else []
    return sorted(int(match[1]) for match in matches if match)


@contextmanager
def _staged_file(path: Path, parts: Iterable[bytes], mode: int) -> Iterator[Path]:
    make_folder(path.parent)
    staged = staging_path(path)
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        try:
            _write(descriptor, parts)
        finally:
            os.close(descriptor)
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _write(descriptor: int, parts: Iterable[bytes]) -> None:
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.writelines(parts)
    os.fsync(descriptor)
