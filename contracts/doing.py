"""What this process is doing now, for the live view. Its listing in the run folder repeats it with each heartbeat.

`doing` and `show` only set a variable, so they may be called from any loop, at any rate.
"""

import time
from typing import Any

import msgspec
from msgspec.structs import replace


class Doing(msgspec.Struct, frozen=True, omit_defaults=True):
    what: str = ""
    done: float | None = None
    total: float | None = None
    unit: str = ""
    seconds: float = 0.0  # since it began
    figures: dict[str, Any] = {}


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
