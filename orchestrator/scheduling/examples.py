"""The order in which a lane draws its examples: shuffled anew each epoch, less those that are set aside."""

from collections import Counter
from hashlib import blake2b

from contracts.config.scheduling import PoolsConfig
from contracts.errors import RunError
from orchestrator.scheduling.events import Decision, Warn
from orchestrator.scheduling.journal import Journal, LaneState, Pool

_ROUNDS = 4


def _noise(key: bytes, first: int, second: int) -> int:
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
            left, right = right, (left + _noise(key, turn, right)) & mask
        position = left << half | right
        if position < count:
            return position


class Examples:
    def __init__(
        self,
        name: str,
        state: LaneState,
        pools: PoolsConfig | None,
        seed: int,
        max_epochs: int | None,
        journal: Journal,
        decisions: list[Decision],
    ) -> None:
        self.aside: dict[int, Pool] = {}  # every example that is not in the normal pool
        self.pool_sizes = Counter[Pool]()
        self.suspended = False
        self._name, self._state, self._pools = name, state, pools
        self._seed, self._max_epochs = seed, max_epochs
        self._journal, self._decisions = journal, decisions
        self._refills = 0

    def draw(self) -> int | None:
        """The next example, or None after the last epoch."""
        example = self.peek()
        if example is not None:
            self._advance()
        return example

    def put_back(self, example: int) -> None:
        self._state.returned.append(example)
        self._journal.entry.lanes[self._name] = self._state

    def peek(self) -> int | None:
        state = self._state
        if self.suspended:
            return None
        while state.returned:
            if self.aside.get(state.returned[0]) != "unusable":
                return state.returned[0]
            self._advance()
        while True:
            spent = state.position == state.examples
            if self._max_epochs is not None and state.epoch + spent >= self._max_epochs:
                return None
            if spent:
                self._begin_epoch()
            key = f"{self._seed} {state.epoch} {self._name}".encode()
            example = shuffled(state.position, state.examples, key)
            if example not in self.aside or _noise(key, -1, example) < self._readmitted(self.aside[example]) * 2**64:
                return example
            self._advance()

    def rate(self, example: int, mean_reward: float) -> None:
        pools = self._pools
        if pools is None or self.aside.get(example) == "unusable":
            return
        easy = pools.easy_reward is not None and mean_reward >= pools.easy_reward
        hard = pools.hard_reward is not None and mean_reward <= pools.hard_reward
        self.move(example, "easy" if easy else "hard" if hard else "normal")

    def move(self, example: int, pool: Pool) -> None:
        if self.aside.get(example, "normal") == pool:
            return
        if example in self.aside:
            self.pool_sizes[self.aside.pop(example)] -= 1
        if pool != "normal":
            self.aside[example] = pool
            self.pool_sizes[pool] += 1
        self._journal.entry.pools.setdefault(self._name, {})[example] = pool
        if self.pool_sizes["unusable"] == self._state.examples:
            raise RunError(
                f'none of the {self._state.examples} examples of "{self._name}" is usable. '
                "The warnings above give the reason for each."
            )

    def _readmitted(self, pool: Pool) -> float:
        if pool == "unusable":
            return 0
        if self._pools is None:  # they were switched off on resume
            return 1
        return self._pools.easy_share if pool == "easy" else self._pools.hard_share

    def _advance(self) -> None:
        if self._state.returned:
            del self._state.returned[0]
        else:
            self._state.position += 1
        self._journal.entry.lanes[self._name] = self._state

    def _begin_epoch(self) -> None:
        self._state.epoch += 1
        self._state.position = 0
        self._journal.entry.lanes[self._name] = self._state
        if len(self.aside) < self._state.examples:
            return
        for example in [example for example, pool in self.aside.items() if pool != "unusable"]:
            self.move(example, "normal")
        self._refills += 1
        if self._refills.bit_count() == 1:
            message = f'every example of "{self._name}" has become easy or hard, so all of them are readmitted.'
            self._decisions.append(Warn(message))
