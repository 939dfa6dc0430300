"""What this process is doing now, for the live view. Its listing in the run folder repeats it with each heartbeat.

`doing` and `show` only set a variable, so they may be called from any loop, at any rate.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from loguru import logger
from msgspec.structs import replace

_LINE_EVERY_S = 15.0


class Doing(msgspec.Struct, frozen=True, omit_defaults=True):
    what: str = ""
    done: float | None = None
    total: float | None = None
    unit: str = ""
    seconds: float = 0.0  # since it began
    figures: dict[str, Any] = {}

    @property
    def extent(self) -> str:
        scale, unit = (1e6, " MB") if self.unit == "B" else (1, "")
        count = f"{(self.done or 0) / scale:.0f}/{self.total / scale:.0f}{unit} " if self.total else ""
        return f"{count}({duration(self.seconds)})" if self.seconds >= 1 else count.strip()


_now, _since = Doing(), time.monotonic()


def doing(what: str, done: float | None = None, total: float | None = None, unit: str = "") -> None:
    """In words that follow the process's name, such as "loading the model". An empty `what` is nothing special."""
    global _now, _since
    if what != _now.what:
        _since = time.monotonic()
    _now = Doing(what, done, total, unit, figures=_now.figures)


def show(figures: dict[str, Any]) -> None:
    """Plain data that goes out with it. It must hold no secret, and not be changed afterwards."""
    global _now
    _now = replace(_now, figures=figures)


def current() -> Doing:
    return replace(_now, seconds=round(time.monotonic() - _since, 1))


@contextmanager
def logging_progress() -> Iterator[None]:
    """For output that is no terminal: a line now and then, while something takes long."""
    ended = threading.Event()

    def tell() -> None:
        while not ended.wait(_LINE_EVERY_S):
            if (now := current()).what and now.seconds >= _LINE_EVERY_S / 2:
                logger.info("{} {}", now.what, now.extent)

    threading.Thread(target=tell, name="progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours // 24} d {hours % 24} h" if hours >= 48 else f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
