"""What this process is doing now, for the live view: `logs/NAME.now`, beside its log.

`doing` and `show` only set a variable, so they may be called from any loop, at any rate. A thread writes the file.
It is no part of the run's state: it is never synced, and nothing but the view reads it.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from contracts.secrets import redact

SUFFIX = ".now"
_INTERVAL_S = 0.5


class Doing(msgspec.Struct):
    what: str = ""
    done: float | None = None
    total: float | None = None
    unit: str = ""
    seconds: float = 0.0  # since it began. This changes with every write, so a reader can tell a frozen process.
    figures: dict[str, Any] = {}


class _Publisher:
    def __init__(self) -> None:
        self.doing = Doing()
        self.since = time.monotonic()
        self.path: Path | None = None
        self._writing_in: int | None = None  # a pid, since threads don't survive a fork

    def start(self) -> None:
        if self.path and self._writing_in != os.getpid():
            self._writing_in = os.getpid()
            threading.Thread(target=self._write, name="doing", daemon=True).start()

    def _write(self) -> None:
        while path := self.path:
            staged = path.with_name(f".{path.name}")
            with suppress(OSError):
                staged.write_bytes(msgspec.json.encode(current()))
                staged.replace(path)
            time.sleep(_INTERVAL_S)


_publisher = _Publisher()


def doing(what: str, done: float | None = None, total: float | None = None, unit: str = "") -> None:
    """In words that follow the process's name, such as "loading the model". An empty `what` is nothing special."""
    if what != _publisher.doing.what:
        _publisher.since = time.monotonic()
    _publisher.doing = Doing(what, done, total, unit, figures=_publisher.doing.figures)
    _publisher.start()


def show(figures: dict[str, Any]) -> None:
    """Plain data that goes out with it. It must hold no secret, and not be changed afterwards."""
    _publisher.doing = msgspec.structs.replace(_publisher.doing, figures=figures)
    _publisher.start()


def current() -> Doing:
    now = _publisher.doing
    return msgspec.structs.replace(now, what=redact(now.what), seconds=time.monotonic() - _publisher.since)


def publish_beside(log: Path) -> None:
    """From the next `doing` or `show` on."""
    _publisher.path = log.with_suffix(SUFFIX)
    with suppress(OSError):
        _publisher.path.unlink(missing_ok=True)  # of an earlier life


def read(path: Path) -> Doing | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Doing)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
