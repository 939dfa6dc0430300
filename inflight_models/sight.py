"""Where images lie in a sequence of tokens, and what follows from that for its keys, positions and attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Footprint(NamedTuple):
    """What an image of some size takes up in a prompt."""

    text: str
    tokens: int  # how many of that text's tokens are placeholders
    grid: tuple[int, int] | None  # their rows and columns, if the model's positions have those axes


@dataclass(frozen=True, eq=False)
class Picture:
    key: int  # 63 bits of its hash
    content: bytes
    footprint: Footprint


class Sight:
    """The images of one prompt. A placeholder that is sampled after the prompt is a token like any other."""

    def __init__(self, prompt: Array, pictures: Sequence[Picture], placeholder: int) -> None:
        found, counts = np.flatnonzero(prompt == placeholder), [each.footprint.tokens for each in pictures]
        if len(found) != sum(counts):
            raise ValueError(f"the prompt has {len(found)} tokens for images, and its images take {sum(counts)}")
        self.placed = list(zip(pictures, np.split(found, np.cumsum(counts)[:-1]), strict=True))

    def keys(self, ids: Array) -> Array:
        """Different images have the same ids, so what is shared between sequences goes by these."""
        keys = ids.astype(np.int64)
        for picture, places in self.placed:
            keys[places] ^= picture.key
        return keys

    def positions(self, start: int, stop: int) -> Array:
        """On three axes: time, row and column. An image takes up as many positions as its longer side has tokens."""
        at, saved = np.arange(start, stop), 0
        positions = np.tile(at, (3, 1))
        for picture, places in self.placed:
            if grid := picture.footprint.grid:
                inside, after = (at >= places[0]) & (at <= places[-1]), at > places[-1]
                rows, columns = np.divmod(at[inside] - places[0], grid[1])
                positions[:, inside] = places[0] - saved + np.stack([0 * rows, rows, columns])
                saved += len(places) - max(grid)
                positions[:, after] = at[after] - saved
        return positions

    def ahead(self, start: int, stop: int) -> Array:
        """For each token, how many placeholders of its own image follow it without a break."""
        at, counts = np.arange(start, stop), np.zeros(stop - start, int)
        for _, places in self.placed:
            for run in np.split(places, np.flatnonzero(np.diff(places) != 1) + 1):
                counts += (at >= run[0]) * np.maximum(run[-1] - at, 0)
        return counts

    def cut_after(self, tokens: int) -> int:
        """That many tokens, or as many more as it takes not to part an image."""
        return tokens + int(self.ahead(tokens - 1, tokens)[0])


class Stretch(NamedTuple):
    """The tokens that one sequence has in a packed row."""

    sight: Sight | None
    start: int
    stop: int

    def positions(self) -> Array:
        sight, start, stop = self
        return sight.positions(start, stop) if sight else np.tile(np.arange(start, stop), (3, 1))

    def ahead(self) -> Array:
        sight, start, stop = self
        return sight.ahead(start, stop) if sight else np.zeros(stop - start, int)
