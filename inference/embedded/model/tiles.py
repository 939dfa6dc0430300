"""Cuts a step's attention into dense pieces.

A step computes rows from many sequences, and each row attends to its own path of cache slots. A tile is some rows
and the union of their paths, with a mask. Sequences that share much of a path go into one tile, so that the shared
keys are read once. Tiles of about one size are padded and stacked, so that one kernel call serves them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inflight_models.sight import Sight, Stretch

Indices = NDArray[np.int64]

AHEAD = np.iinfo(np.int32).min  # in place of a distance: the key comes later in the row's own image
_MAX_ROWS = 128  # of one sequence in one tile: a long prompt's early rows then skip the later keys
_KEY_ALIGNMENT = 8  # CUDA's kernel would otherwise pad a copy of the mask in every layer


class Span(NamedTuple):
    """The rows that a step computes for one sequence: its tokens from `start` on."""

    path: Indices  # the slot of each of its tokens, up to the last row
    start: int
    first_row: int
    sight: Sight | None = None

    @property
    def stretch(self) -> Stretch:
        return Stretch(self.sight, self.start, len(self.path))

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + len(self.path) - self.start)


class Costs(NamedTuple):
    """What a device spends, in units of one row attending to one key."""

    key: int  # on fetching a key and its value
    call: int  # on one more stack
    max_keys: int  # the most keys that are worth fetching at once

    def of(self, rows: int, keys: int) -> int:
        return keys * (self.key + rows)


CPU_COSTS = Costs(key=4, call=1500, max_keys=2048)
GPU_COSTS = Costs(key=32, call=1_000_000, max_keys=65536)


class Stack(NamedTuple):
    rows: Indices  # [tiles, rows]; -1 pads
    slots: Indices  # [tiles, keys]
    distances: NDArray[np.int32]  # [tiles, rows, keys]: how far back in the row's sequence a key is; negative hides it


@dataclass
class _Tile:
    spans: list[tuple[Span, int]]  # each with how many slots it shares with the one before
    rows: int
    keys: int


def stack_tiles(spans: list[Span], costs: Costs) -> list[Stack]:
    """Give a span its `sight` only if the model attends ahead within an image."""
    groups: list[list[_Tile]] = []
    rows = keys = 0
    for tile in sorted(_tiles(spans, costs), key=lambda tile: (tile.rows, tile.keys), reverse=True):
        count = len(groups[-1]) if groups else 0
        wider = max(keys, tile.keys)
        padding = (count + 1) * costs.of(rows, wider) - count * costs.of(rows, keys) - costs.of(tile.rows, tile.keys)
        if groups and padding <= costs.call and (count + 1) * wider <= costs.max_keys:
            groups[-1].append(tile)
            keys = wider
        else:
            groups.append([tile])
            rows, keys = tile.rows, tile.keys
    return [_stack(group) for group in groups]


def _tiles(spans: list[Span], costs: Costs) -> list[_Tile]:
    tiles: list[_Tile] = []
    before = np.empty(0, np.int64)
    # In this order a path shares no more with any earlier one than with the one just before it.
    for span in sorted(_short_spans(spans), key=lambda span: span.path.tobytes()):
        rows, keys = len(span.rows), len(span.path)
        common = min(len(before), keys)
        shared = int(np.count_nonzero(before[:common] == span.path[:common]))  # paths in a tree never meet again
        before = span.path
        if shared:
            tile = tiles[-1]
            apart = costs.of(tile.rows, tile.keys) + costs.of(rows, keys)
            if costs.of(tile.rows + rows, tile.keys + keys - shared) <= apart:
                tile.spans.append((span, shared))
                tile.rows += rows
                tile.keys += keys - shared
                continue
        tiles.append(_Tile([(span, 0)], rows, keys))
    return tiles


def _short_spans(spans: list[Span]) -> Iterator[Span]:
    for path, start, first_row, sight in spans:
        cut = start
        while cut < len(path):
            stop = sight.cut_after(cut + _MAX_ROWS) if sight else cut + _MAX_ROWS
            yield Span(path[:stop], cut, first_row + cut - start, sight)
            cut = stop


def _stack(tiles: list[_Tile]) -> Stack:
    height, width = max(tile.rows for tile in tiles), max(tile.keys for tile in tiles)
    width += -width % _KEY_ALIGNMENT
    rows = np.full((len(tiles), height), -1, np.int64)
    slots = np.empty((len(tiles), width), np.int64)
    distances = np.full((len(tiles), height, width), -1, np.int32)
    for index, tile in enumerate(tiles):
        row = key = 0
        columns = np.empty(0, np.int64)
        for span, shared in tile.spans:
            end_row, end_key = row + len(span.rows), key + len(span.path) - shared
            columns = np.concatenate([columns[:shared], np.arange(key, end_key)])
            positions = np.arange(len(span.path), dtype=np.int32)
            rows[index, row:end_row] = span.rows
            slots[index, key:end_key] = span.path[shared:]
            own = positions[span.start :, None] - positions
            if span.sight:
                own[(own < 0) & (own >= -span.stretch.ahead()[:, None])] = AHEAD
            distances[index][row:end_row, columns] = own
            row, key = end_row, end_key
        # Padding must stay finite: an unwritten slot may hold NaN, and so would a row that sees no key.
        slots[index, key:] = slots[index, 0]
        distances[index, row:, 0] = 0
    return Stack(rows, slots, distances)
