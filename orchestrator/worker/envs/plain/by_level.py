"""Examples that are made on demand, each at a level of difficulty."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from random import Random
from typing import Any

from inflight_common.errors import ConfigError


class ByLevel(Sequence[Any]):
    """`count` rows, of each of the `levels` in turn. `make(level, rng)` returns a row, or a prompt.

    A row depends only on `seed` and its position, as long as `make` draws from nothing but `rng`.
    """

    def __init__(
        self, make: Callable[[Any, Random], Any], levels: Iterable[float], count: int = 100_000, seed: int = 0
    ) -> None:
        self._make, self._levels, self._count, self._seed = make, list(levels), count, seed
        if not 0 < len(self._levels) <= count:
            raise ConfigError("ByLevel needs at least one level, and a count that is at least their number.")

    @property
    def difficulties(self) -> Iterator[float]:
        return islice(cycle(self._levels), self._count)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        position = range(self._count)[position]
        level = self._levels[position % len(self._levels)]
        row = self._make(level, Random(f"{self._seed} {position}"))
        if not isinstance(row, str | Mapping):
            raise ConfigError(f"ByLevel's function returned a {type(row).__name__}. Return a dict, or a text.")
        return {**({"prompt": row} if isinstance(row, str) else row), "difficulty": level}
