"""What a tracker is, and the points that it gets."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from contracts.store.metrics import Row
from inflight_common.secrets import redact

_NO_CURVE = {"step", "time", "cpu_threads", "cpu_cores"}


@dataclass(frozen=True)
class Point:
    step: int
    is_evaluation: bool
    values: dict[str, float]
    time: float | None

    @classmethod
    def of(cls, row: Row, is_evaluation: bool) -> "Point":
        numbers = list(_numbers({key: value for key, value in row.items() if key not in _NO_CURVE}))
        names = redact("\0".join(name for name, _ in numbers)).split("\0")  # at once, since each call has a cost
        if len(names) != len(numbers):
            names = [redact(name) for name, _ in numbers]
        return cls(row["step"], is_evaluation, dict(zip(names, (n for _, n in numbers), strict=True)), row.get("time"))


class Tracker(Protocol):
    """Follows one lineage. Its own store tells what it already holds, so no crash leaves a gap or a double."""

    last_step: int  # 0 if it held none at its start
    last_evaluation: int  # -1 if it held none

    def send(self, points: list[Point]) -> None: ...

    def close(self) -> None:
        """Returns once all that was sent is safe."""


def last_final_evaluation(step: int, values: Mapping[str, float]) -> int:
    """Given the latest one. If an environment failed it wholly, a resume runs it again, which is yet to be sent."""
    shares = (value for name, value in values.items() if name.endswith("/left_out_share"))
    return step - (1 in shares)


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield f"{prefix}{key}", value
