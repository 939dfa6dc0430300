"""Chooses the tokens of each step: oldest sequence first, and no token twice."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from inference.embedded.engine.prefix_cache import Edge, PrefixCache
from inference.embedded.engine.sequence import Sequence
from inference.embedded.model.lora import Adapter
from inference.embedded.model.states import StateCache
from inference.embedded.model.tiles import Span

MAX_RUNNING = 256


@dataclass
class ForwardPass:
    """One forward pass. Each token that it computes is a row."""

    adapter: Adapter | None
    ids: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    row_of_slot: dict[int, int] = field(default_factory=dict)
    sampling: list[tuple[Sequence, int]] = field(default_factory=list)  # with the row of its last token
    scoring: list[tuple[Sequence, Span]] = field(default_factory=list)


class TokenScheduler:
    def __init__(
        self, cache_tokens: int, step_tokens: int, states: StateCache | None = None, whole_images: bool = False
    ) -> None:
        self._whole_images = whole_images
        self.cache = PrefixCache(cache_tokens)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._turn = 0
        self._states = states
        self._most_running = min(MAX_RUNNING, states.capacity // 2) if states else MAX_RUNNING

    def plan(self) -> ForwardPass:
        """The next step. Its slots count as filled from here on, so it must be run, or the cache forgotten."""
        # A step runs with one adapter or none, so those that are in use take turns.
        candidates = [*self.running, self.waiting[0]] if self.waiting else self.running
        adapters = list(dict.fromkeys(sequence.settings.adapter for sequence in candidates))
        self._turn += 1
        step = ForwardPass(adapters[self._turn % len(adapters)])

        for sequence in self.running:  # making room shortens the list from its end
            if sequence.settings.adapter is step.adapter and len(step.ids) < self._step_tokens:
                self._take_cached(sequence)
                if self._make_room(sequence, self._tokens_to_compute(sequence, step)):
                    self._compute(sequence, step)
        while self.waiting and len(step.ids) < self._step_tokens:
            sequence = self.waiting[0]
            if len(self.running) >= self._most_running + (sequence.settings.priority < 0):  # a place for the urgent
                break
            if sequence.settings.adapter is not step.adapter or not self._admit(sequence):
                break
            self._compute(sequence, step)
        return step

    def retire(self) -> None:
        """Drop the sequences that have finished or were cancelled, and put the queue in order."""
        for sequence in (*self.running, *self.waiting):
            if sequence.cancelled and not sequence.finished:
                sequence.finish("abort")
            if sequence.finished:
                self._release(sequence)
        self.running = [sequence for sequence in self.running if not sequence.finished]
        waiting = (sequence for sequence in self.waiting if not sequence.finished)
        self.waiting = deque(sorted(waiting, key=lambda sequence: sequence.settings.priority))

    def forget_cache(self, *, recompute: bool) -> None:
        """No later request will read what is cached now. Sequences that have sampled keep theirs unless `recompute`."""
        self.cache.forget()
        for sequence in reversed(self.running.copy()):
            if recompute or not sequence.sampled:
                self._preempt(sequence)

    def _admit(self, sequence: Sequence) -> bool:
        self._take_cached(sequence)
        # Leave the others a token each, or the newcomer would be the first to be preempted.
        if self.cache.room < len(sequence.ids) - sequence.cached + len(self.running):
            self._release(sequence)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempt the youngest sequences until the tokens fit. False if this one had to go itself."""
        while self.cache.room < tokens:
            youngest = self.running[-1]
            self._preempt(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        if sequence.scores_prompt:
            sequence.prompt_scores.clear()
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence.slots[: sequence.cached].tolist())
        sequence.cached = 0

    def _take_cached(self, sequence: Sequence) -> None:
        while sequence.cached < len(sequence.ids) and (slot := self.cache.find(_next_edge(sequence))) is not None:
            sequence.slots[sequence.cached] = slot
            sequence.cached += 1

    def _tokens_to_compute(self, sequence: Sequence, step: ForwardPass) -> int:
        return self._end(sequence, sequence.cached, step) - sequence.cached

    def _end(self, sequence: Sequence, start: int, step: ForwardPass) -> int:
        """How far into the sequence this step gets."""
        end = min(len(sequence.ids), start + self._step_tokens - len(step.ids))
        return sequence.sight.cut_after(end) if sequence.sight and self._whole_images else end

    def _compute(self, sequence: Sequence, step: ForwardPass) -> None:
        end = len(sequence.ids)
        if sequence.cached < end or int(sequence.slots[end - 1]) not in step.row_of_slot:
            start = min(sequence.cached, end - 1)  # even if earlier steps cached all, since logits aren't kept
            start = self._states.resumes_at(sequence.slots[:start]) if self._states else start
            end = self._end(sequence, start, step)
            self._add_slots(sequence, end)
            span = Span(sequence.slots[:end], start, len(step.ids), sequence.sight)
            step.spans.append(span)
            step.row_of_slot.update(zip(span.path[start:].tolist(), span.rows, strict=True))
            step.ids += sequence.ids[start:end]
            if sequence.scores_prompt:
                step.scoring.append((sequence, span))
        if end == len(sequence.ids):
            step.sampling.append((sequence, step.row_of_slot[int(sequence.slots[end - 1])]))

    def _add_slots(self, sequence: Sequence, end: int) -> None:
        while sequence.cached < end:
            sequence.slots[sequence.cached] = slot = self.cache.add(_next_edge(sequence))
            sequence.cached += 1
            if self._states:
                self._states.drop(slot)


def _next_edge(sequence: Sequence) -> Edge:
    parent: Hashable
    if sequence.cached:
        parent = int(sequence.slots[sequence.cached - 1])
    elif sequence.scores_prompt:
        parent = object()  # a tree of its own: it needs the logits of every token
    else:
        parent = (sequence.settings.salt, sequence.settings.adapter)
    return parent, sequence.keys[sequence.cached]
