"""The states of a hybrid model's recurrent layers, each under the slot of the last token that it has seen.

Unlike keys and values, a state exists only where a step's span ended. A sequence goes on from the latest one on its
path, and computes the tokens after that again.
"""

from collections import OrderedDict

from inference.embedded.model.tiles import Indices, Span
from inflight_models.segments import State


class StateCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._states: OrderedDict[int, State] = OrderedDict()  # the first is evicted first

    def resumes_at(self, path: Indices) -> int:
        """How many of its tokens the latest state has seen."""
        return next((seen for seen in range(len(path), 0, -1) if int(path[seen - 1]) in self._states), 0)

    def drop(self, slot: int) -> None:
        """The slot is given to another token."""
        self._states.pop(slot, None)

    def before(self, spans: list[Span]) -> dict[int, State]:
        return {at: self._states[int(span.path[span.start - 1])] for at, span in enumerate(spans) if span.start}

    def save(self, spans: list[Span], states: list[State]) -> None:
        for span in spans:
            if span.start:  # one that decoding has passed is seldom wanted again, unlike the end of a turn
                self._states.move_to_end(int(span.path[span.start - 1]), last=len(span.rows) > 1)
        for span, state in zip(spans, states, strict=True):
            self._states[int(span.path[-1])] = state
            self._states.move_to_end(int(span.path[-1]))
        while len(self._states) > self.capacity:
            self._states.popitem(last=False)
