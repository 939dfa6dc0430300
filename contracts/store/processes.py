"""`processes/`: who is working in the folder. Each holds a lock on its file, which the kernel frees when it dies."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from contracts.errors import ConfigError
from contracts.store import files

_LOCK_PATIENCE_S = 0.5  # `alive` holds a lock for an instant


class Process(msgspec.Struct):
    role: str
    pid: int
    host: str
    name: str


class Processes:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def hold(self, role: str, name: str | None = None, pid: int | None = None) -> Iterator[None]:
        """Be listed, under a name (by default the role) that no living process has."""
        files.make_folder(self.path)
        path = self.path / f"{name or role}.json"
        with path.open("a+b") as file:
            deadline = time.monotonic() + _LOCK_PATIENCE_S
            while not _try_lock(file.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    holder = _read(path)
                    who = f" (pid {holder.pid} on {holder.host})" if holder else ""
                    raise ConfigError(
                        f"{self.path.parent} is in use by a running {role}{who}. Stop it, or set another output_dir."
                    )
                time.sleep(0.02)
            file.truncate(0)
            file.write(msgspec.json.encode(Process(role, pid or os.getpid(), socket.gethostname(), name or role)))
            file.flush()
            os.fsync(file.fileno())  # or other hosts see an empty file
            yield

    def alive(self) -> list[Process]:
        found = []
        for path in sorted(self.path.glob("*.json")):
            with path.open("rb") as file:
                if not _try_lock(file.fileno(), fcntl.LOCK_SH) and (process := _read(path)):
                    found.append(process)
        return found


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise ConfigError(
            f"the run folder's file system can't lock files ({error.strerror}). "
            "Mount it with locking (for Lustre, -o flock), or set another output_dir."
        ) from None
    return True


def _read(path: Path) -> Process | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Process)
    except msgspec.DecodeError:
        return None  # locked, but not yet written
