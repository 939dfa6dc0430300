"""`[limits]` as a worker applies them, without the libraries that the config needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

MIB = 2**20
MOST_MEGAPIXELS = 170  # Pillow opens little more
MOST_TOP_K = 128  # in training, where a server lists every token that it kept
ROOM_FOR_TIES = 8  # top-k also keeps the tokens that tie with the kth, as some do in bfloat16
MOST_TOP_LOGPROBS = MOST_TOP_K + ROOM_FOR_TIES
_ITEM_BYTES = 8  # what an item of a list or an object counts for, beside its text


@dataclass(frozen=True)
class Limits:
    request_mib: float = 64
    row_mib: float = 32
    nesting: int = 64
    image_megapixels: float = 25

    def row_excess(self, row: object) -> str | None:
        """How an example is beyond the limits, if it is."""
        return self._excess(row, self.row_mib * MIB)

    def depth_excess(self, value: object) -> str | None:
        return self._excess(value, math.inf)

    def _excess(self, value: object, bytes_left: float) -> str | None:
        """Goes level by level and stops at the first limit, so that neither depth nor a cycle can hold it up."""
        level = [value]
        for _ in range(self.nesting + 1):
            below: list[object] = []
            nests = False
            for item in level:
                if isinstance(item, str | bytes):
                    bytes_left -= len(item)
                elif isinstance(item, list | tuple | Mapping):
                    nests = True
                    bytes_left -= _ITEM_BYTES * len(item)
                    below += item.values() if isinstance(item, Mapping) else item
                if bytes_left < 0:
                    return too_large("row_mib", self.row_mib)
            if not nests:
                return None
            level = below
        return too_deep(self.nesting)


def too_large(key: str, mib: float) -> str:
    return f"is larger than limits.{key} = {mib:g} MiB. Shorten it, or raise that."


def too_deep(nesting: int) -> str:
    return f"is nested deeper than limits.nesting = {nesting} levels. Flatten it, or raise that."


in_force = Limits()


def enforce(limits: Limits) -> None:
    """For the whole process: the adapters start HTTP servers of their own, and all obey the same limits."""
    global in_force
    in_force = limits
