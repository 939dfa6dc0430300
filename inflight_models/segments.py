"""Runs a recurrence along a row of packed tokens, in which each unbranched segment starts from its parent's state."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

State = list[Tensor]  # of one sequence: a tensor for each recurrence, in the order in which the model runs them
Recurrence = Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]
"""From inputs of (batch, tokens, ...) and their first states, or None for zeros, to outputs and last states."""


class Segment(NamedTuple):
    length: int
    parent: int | None = None  # an earlier segment, at whose end it goes on


class Segments:
    """They lie in the row in their order. Those that don't depend on each other run as a batch."""

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, carried: Mapping[int, State] | None = None
    ) -> None:
        """With `carried`, these roots go on from earlier passes, and `final` keeps what a later pass needs."""
        self.recurrences = 0
        self.final: list[State] = [[] for _ in segments] if carried is not None else []
        self._segments, self._carried = segments, carried or {}
        self._batches = _batches(segments, needs_every_state=carried is not None)
        lengths = np.array([segment.length for segment in segments])
        starts, rows, real = np.cumsum(lengths) - lengths, [], []
        for batch in self._batches:  # a short segment repeats its last token
            offsets, last = np.arange(lengths[batch].max()), lengths[batch, None] - 1
            rows.append((starts[batch, None] + np.minimum(offsets, last)).ravel())
            real.append((offsets <= last).ravel())
        self._sizes, padded, places = list(map(len, rows)), np.concatenate(rows), np.flatnonzero(np.concatenate(real))
        self._rows = torch.as_tensor(padded, device=device)
        self._places = torch.as_tensor(places[padded[places].argsort()], device=device)

    def run(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """The inputs and the result are (1, tokens, ...)."""
        states: dict[int | None, Tensor] = {}
        outputs = []
        # One gather and one split: a slice for each batch would fill a whole row of zeros in its backward pass.
        pieces = (each.squeeze(0).index_select(0, self._rows).split(self._sizes) for each in inputs)
        for batch, *tokens in zip(self._batches, *pieces, strict=True):
            before = [
                self._carried[at][self.recurrences] if at in self._carried else states.get(self._segments[at].parent)
                for at in batch
            ]
            output, after = recurrence([each.unflatten(0, (len(batch), -1)) for each in tokens], _stacked(before))
            outputs.append(output.flatten(0, 1))
            states.update(zip(batch, after.unbind(), strict=True))
        for at, final in enumerate(self.final):
            final.append(states[at].clone())  # a view would keep its whole batch alive
        self.recurrences += 1
        return torch.cat(outputs).index_select(0, self._places)[None]


def _batches(segments: Sequence[Segment], needs_every_state: bool) -> list[list[int]]:
    """Parents first. Padding would spoil a state, so only leaves are padded, to under twice their length."""
    parents, depths = {segment.parent for segment in segments}, list[int]()
    batches: dict[tuple[int, int], list[int]] = defaultdict(list)
    for at, (length, parent) in enumerate(segments):
        depths.append(0 if parent is None else depths[parent] + 1)
        exact = needs_every_state or at in parents
        batches[(depths[at], length) if exact else (len(segments), (length - 1).bit_length())].append(at)
    return [batches[key] for key in sorted(batches)]


def _stacked(states: list[Tensor | None]) -> Tensor | None:
    some = next((state for state in states if state is not None), None)
    return None if some is None else torch.stack([torch.zeros_like(some) if each is None else each for each in states])
