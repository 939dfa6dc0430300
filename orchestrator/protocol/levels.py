"""The difficulty of each of an environment's training examples, in a byte each."""

from msgspec import Struct

MOST_LEVELS = 256


class Levels(Struct, frozen=True):
    values: tuple[float, ...]  # rising
    indices: bytes  # into those, for each example

    def __getitem__(self, example: int) -> float:
        return self.values[self.indices[example]]
