"""The order of one epoch: a shuffle of the examples, less those that it had drawn before the data was edited."""

import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from hashlib import blake2b
from itertools import accumulate, pairwise

from orchestrator.scheduling.core.journal import LaneState

_ROUNDS = 4


def noise(key: bytes, first: int, second: int) -> int:
    return int.from_bytes(blake2b(b"%d %d %b" % (first, second, key), digest_size=8).digest(), "little")


def shuffled(position: int, count: int, key: bytes) -> int:
    """What stands at `position` in the permutation of range(count) that `key` names.

    A Feistel network needs no list, so a new epoch of millions of examples doesn't stall the loop, and no library's
    next release can change the order of a run that is resumed.
    """
    half = ((count - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = position >> half, position & mask
        for turn in range(_ROUNDS):
            left, right = right, (left + noise(key, turn, right)) & mask
        position = left << half | right
        if position < count:
            return position


def pack(examples: Iterable[int]) -> bytes:
    """A set of examples, in about a byte each, since every snapshot of its epoch holds it."""
    gaps = array("q", (later - earlier for earlier, later in pairwise([0, *sorted(examples)])))
    return zlib.compress(gaps.tobytes()) if gaps else b""


class Order:
    def __init__(self, name: str, state: LaneState, seed: int, drawn: bytes = b"") -> None:
        """`drawn` is packed. Numbers beyond the lane's examples stand for rows that have been removed since."""
        self.key = f"{seed} {state.epoch} {name}".encode()
        self.drawn = drawn
        self._skipped = array("q", accumulate(array("q", zlib.decompress(drawn) if drawn else b"")))
        self._present = bisect_left(self._skipped, state.examples)
        self.size = state.examples - self._present

    def __getitem__(self, position: int) -> int:
        rank, skipped = shuffled(position, self.size, self.key), self._skipped
        return rank + bisect_right(range(self._present), rank, key=lambda index: skipped[index] - index)

    def before(self, position: int) -> set[int]:
        """Every example that the epoch has passed by then."""
        whole = position == self.size
        return {
            *self._skipped,
            *(range(self.size + self._present) if whole else map(self.__getitem__, range(position))),
        }
