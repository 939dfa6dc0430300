"""A micro-batch: paths merged into prefix trees, and laid out depth first in one row with no padding."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from contracts.records import pack_ids
from inflight_models.sight import Stretch
from trainer.layout.paths import Array, ScoredTokens, TokenPath, in_tree_order

# A rank with nothing to do still has to take part in the others' collectives.
_FILLER = TokenPath(pack_ids([0]), [])


class Tree:
    """Token k is token q or an ancestor of it exactly if `k <= q < ends[k]`.

    Targets stand in the order of `calls`. Those that follow the same token at one temperature share a row of logits.
    """

    def __init__(self, paths: Sequence[TokenPath]) -> None:
        ordered = in_tree_order(paths or [_FILLER])
        self.ids = np.concatenate([np.frombuffer(path.ids, np.int32)[shared:] for path, shared in ordered], dtype=int)
        self.positions = np.concatenate([np.arange(shared, len(path)) for path, shared in ordered])
        self.ends = np.empty_like(self.positions)
        self.calls: list[Any] = [call for path, _ in ordered for call in path.calls]
        self.stretches = [Stretch(path.sight, shared, len(path)) for path, shared in ordered]
        self.has_images = any(path.sight for path in paths)
        self.experts = _routed_experts(ordered)

        sources: list[Array] = []
        places, filled = np.empty(0, int), 0  # where each token of the current path lies in the row
        for path, shared in ordered:
            places = np.concatenate([places[:shared], np.arange(filled, filled + len(path) - shared)])
            filled += len(path) - shared
            self.ends[places] = filled
            sources += [places[call.positions] for call in path.calls]

        self.targets = joined((call.targets for call in self.calls), int)
        temperatures, kinds = np.unique(self.each_target(call.temperature for call in self.calls), return_inverse=True)
        rows, self.target_rows = np.unique(kinds * filled + joined(sources, int), return_inverse=True)
        self.row_tokens = rows % filled
        self.row_temperatures = temperatures[rows // filled].astype(np.float32)

        listed = [call.candidates for call in self.calls if call.candidates]
        self.candidates = joined((each.ids for each in listed), int)
        self.candidate_sampler_logprobs = joined((each.sampler_logprobs for each in listed), np.float32)
        counts = joined(map(_candidate_counts, self.calls), int)
        # They stand in a table, with a line for each target.
        self.candidate_lines = np.repeat(np.arange(len(counts)), counts)
        self.candidate_columns = np.arange(len(self.candidates)) - np.repeat(np.cumsum(counts) - counts, counts)
        self.candidate_width = int(counts.max(initial=0))

    def segments(self) -> list[tuple[int, int | None]]:
        """The row's unbranched stretches: each one's length, and the index of the one that it follows."""
        cuts = np.flatnonzero((np.diff(self.positions) != 1) | (np.diff(self.ends) != 0)) + 1
        ending_at: dict[int, int] = {}  # depth first, the latest that ended at a depth is on the current path
        found = []
        for index, (start, stop) in enumerate(pairwise([0, *cuts.tolist(), len(self.ids)])):
            depth = int(self.positions[start])
            found.append((stop - start, ending_at.get(depth)))
            ending_at[depth + stop - start] = index
        return found

    def each_target(self, values: Iterable[Any]) -> Array:
        """One value for each call, repeated for each of its targets."""
        return np.repeat(np.array(list(values)), np.array([len(call.targets) for call in self.calls], int))


def _routed_experts(ordered: list[tuple[TokenPath, int]]) -> Array | None:
    """With -1 for the tokens of paths that have none."""
    shape = next((path.experts.shape[1:] for path, _ in ordered if path.experts is not None), None)
    if shape is None:
        return None
    tables = (
        np.full((len(path) - shared, *shape), -1) if path.experts is None else path.experts[shared:]
        for path, shared in ordered
    )
    return np.concatenate(list(tables), dtype=np.int32)


def _candidate_counts(call: ScoredTokens) -> Array:
    return call.candidates.counts if call.candidates else np.zeros(len(call.targets), int)


def joined(arrays: Iterable[Array], dtype: type) -> Array:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)
