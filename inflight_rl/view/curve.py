"""A reward curve in bounded memory, however long the run."""

from collections import defaultdict

_MOST_BINS = 512


class BinnedCurve:
    def __init__(self) -> None:
        self.latest = 0.0
        self._steps_per_bin = 1
        self._bins: dict[int, tuple[float, int]] = {}  # a sum and a count

    def add(self, step: int, value: float) -> None:
        self.latest = value
        total, count = self._bins.get(index := (step - 1) // self._steps_per_bin, (0.0, 0))
        self._bins[index] = (total + value, count + 1)
        if len(self._bins) > _MOST_BINS:
            self._steps_per_bin *= 2
            self._bins = _joined([(index // 2, both) for index, both in self._bins.items()])

    def means(self, last_step: int, columns: int) -> list[float | None]:
        """Steps 1 to `last_step` in at most that many columns. None where the environment was in no batch."""
        bins = (last_step - 1) // self._steps_per_bin + 1
        columns = min(columns, bins)
        joined = _joined([(index * columns // bins, both) for index, both in self._bins.items()])
        return [joined[column][0] / joined[column][1] if column in joined else None for column in range(columns)]


def _joined(bins: list[tuple[int, tuple[float, int]]]) -> dict[int, tuple[float, int]]:
    joined: dict[int, tuple[float, int]] = defaultdict(lambda: (0.0, 0))
    for index, (total, count) in bins:
        joined[index] = (joined[index][0] + total, joined[index][1] + count)
    return dict(joined)
