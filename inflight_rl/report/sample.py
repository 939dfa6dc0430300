"""The groups that a report reads. However long the run, that is a bounded number of steps and of transcripts."""

import random
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeVar

import msgspec

from contracts.records import Group
from contracts.store.batches import Batches
from inflight_common.errors import RunError
from inflight_rl.report.transcripts import ShownGroup, hide_secrets, shown_group

MAX_GROUPS = 1500
MAX_BYTES = 12 * 2**20  # of the groups in a page
_MAX_TOKENS = 20_000_000  # of the groups that are read
_MAX_STEPS = 300  # whose summaries are read

T = TypeVar("T")
_Found = dict[int, dict[int, int]]  # by step and group id, its tokens


def stratified(items: Sequence[T], count: int) -> list[T]:
    """The first, the last, and one from each stretch between: at random, since a fixed stride could meet a cycle."""
    if len(items) <= count:
        return list(items)
    rng = random.Random(0)
    edges = [1 + (len(items) - 2) * index // max(1, count - 2) for index in range(count - 1)]
    return [items[0], *(items[rng.randrange(low, high)] for low, high in pairwise(edges)), items[-1]]


class GroupSample:
    def __init__(self, batches: Batches, wanted: range | None, share: float) -> None:
        """`share` is this run's part of the page."""
        self._batches, self._share = batches, share
        self._groups: dict[int, ShownGroup] = {}
        self.unreadable: dict[int, str] = {}  # by step, why
        self.kept = batches.steps()
        self.steps = [step for step in self.kept if wanted is None or step in wanted]
        scanned = stratified(self.steps, _MAX_STEPS)
        by_env = self._scan(scanned)
        seen = sum(len(found) for by_step in by_env.values() for found in by_step.values())
        self.total = round(seen * len(self.steps) / max(1, len(scanned)))
        self.total_is_exact = len(scanned) == len(self.steps)
        chosen: dict[int, list[int]] = defaultdict(list)
        for by_step in by_env.values():
            for step, ids in _choose(by_step, share if seen <= MAX_GROUPS * share else share / len(by_env)).items():
                chosen[step] += ids
        self._read(chosen)

    def of_env(self, env: str) -> list[ShownGroup]:
        return sorted((group for group in self._groups.values() if group.env == env), key=_order)

    def envs(self) -> list[str]:
        return list(dict.fromkeys(group.env for group in self._groups.values() if not group.demonstration))

    def read_more(self, env: str, first: int, last: int) -> None:
        """Read more of one environment's groups, from the steps in which something changed."""
        by_step = self._scan(stratified([step for step in self.kept if first <= step <= last], 24))[env]
        self._read({step: _at_random(list(ids), 8) for step, ids in by_step.items()})

    def for_page(self, needed: Container[int]) -> list[ShownGroup]:
        """The needed groups, and as many of the others as there is room for."""
        groups = _at_random(list(self._groups.values()), len(self._groups))
        shown, room = [], MAX_BYTES * self._share
        for group in sorted(groups, key=lambda group: group.group_id not in needed):
            room -= len(msgspec.json.encode(group))
            if group.group_id in needed or (room > 0 and group.step in self.steps):
                hide_secrets(group)
                shown.append(group)
        return sorted(shown, key=_order)

    def summaries(self, step: int) -> list[Group]:
        groups: list[Group] = []
        with self._reading(step):
            groups.extend(self._batches.summaries(step))
        return groups

    def _scan(self, steps: list[int]) -> dict[str, _Found]:
        by_env: dict[str, _Found] = defaultdict(lambda: defaultdict(dict))
        for step in steps:
            for group in self.summaries(step):
                by_env[group.env][step][group.group_id] = group.tokens
        return by_env

    def _read(self, chosen: Mapping[int, list[int]]) -> None:
        for step, ids in chosen.items():
            if new := {group_id for group_id in ids if group_id not in self._groups}:
                with self._reading(step):
                    for encoded in self._batches.read_step(step, only=new):
                        self._groups[encoded.group.group_id] = shown_group(step, encoded)

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except (RunError, OSError) as error:
            if self._batches.is_sealed(step):  # or it has just been pruned
                self.unreadable[step] = str(error)


def _choose(found: _Found, share: float) -> dict[int, list[int]]:
    """Group ids by step, for one environment's share of the sample."""
    tokens = [each for groups in found.values() for each in groups.values()]
    room = max(24, int(share * min(MAX_GROUPS, _MAX_TOKENS * len(tokens) / max(1, sum(tokens)))))
    if len(tokens) <= room:
        return {step: list(groups) for step, groups in found.items()}
    # Four groups a step, where there are so many, so that a step's replies can be compared.
    steps = stratified(list(found), room // min(4, max(map(len, found.values()))))
    return {step: _at_random(list(found[step]), room // len(steps)) for step in steps}


def _at_random(items: list[T], count: int) -> list[T]:
    """At random, since a batch begins with its quickest groups."""
    return random.Random(0).sample(items, min(count, len(items)))


def _order(group: ShownGroup) -> tuple[int, int]:
    return group.step, group.group_id
