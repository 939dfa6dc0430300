"""Which example a lane draws next: those given back, the epoch's order less those left out, then those that failed."""

from collections import Counter

from contracts.config.scheduling import PoolsConfig
from inflight_common.errors import RunError
from orchestrator.scheduling.core.curriculum.course import Course
from orchestrator.scheduling.core.events import Decision, Warn
from orchestrator.scheduling.core.journal import Entry, Failures, Journal, LaneState, Pool
from orchestrator.scheduling.core.order import Order, noise

_CHANCES = 2  # failed groups in a row, after which an example is left out
_REST_EPOCHS = 4  # for so long, and this many times as long after each further failure
_MOST_RESTS = 8


class ExampleSampler:
    def __init__(
        self,
        name: str,
        state: LaneState,
        pools: PoolsConfig | None,
        course: Course,
        seed: int,
        max_epochs: int | None,
        stored: Entry,
        journal: Journal,
        decisions: list[Decision],
    ) -> None:
        self.excluded: dict[int, Pool] = {}  # every example that is not in the normal pool
        self.pool_sizes = Counter[Pool]()
        self.failures: dict[int, Failures] = {}
        self.order = Order(name, state, seed, stored.drawn.get(name, b"") if state.edited else b"")
        self.suspended = False
        self.course = course
        self._name, self._state, self._pools = name, state, pools
        self._seed, self._max_epochs = seed, max_epochs
        self._journal, self._decisions = journal, decisions
        self._due: set[int] = set()  # the examples that are owed a group, and may be drawn
        self._failed_lately: set[int] = set()  # since a group was last scored
        self._warnings = Counter[str]()
        for example, pool in stored.pools.get(name, {}).items():
            self.move(example, pool)
        for example, failures in stored.failures.get(name, {}).items():
            self._note(example, failures)

    def draw(self) -> int | None:
        """The next example, or None after the last epoch."""
        example = self.peek()
        if example is not None:
            self._advance(example)
        return example

    def put_back(self, example: int) -> None:
        self._state.returned.append(example)
        self._touch()

    def peek(self) -> int | None:
        state = self._state
        if self.suspended:
            return None
        while state.returned:
            if self.excluded.get(example := state.returned[0]) != "unusable":
                return example
            self._advance(example)
        while True:
            spent = state.position == self.order.size
            over = self._max_epochs is not None and state.epoch + spent >= self._max_epochs
            if self._due and (spent or over):
                return min(self._due)
            if over:
                return None
            if spent:
                self._begin_epoch()
            example = self.order[state.position]
            chance = self._readmitted(example) * self.course.chance(example)
            if chance == 1 or noise(self.order.key, -1, example) < chance * 2**64:
                return example
            self._advance(example)

    def owe(self, example: int) -> None:
        """A group of it came to nothing. It gets another at the end of the epoch, or once it is no longer left out."""
        failures = self.failures.get(example, Failures())
        failures.owed += 1
        self._note(example, failures)

    def fail(self, example: int) -> None:
        self.owe(example)
        self._failed_lately.add(example)
        if self.excluded.get(example) in ("failing", "unusable"):
            return
        failures = self.failures[example]
        failures.in_a_row += 1
        if failures.in_a_row >= _CHANCES:
            rest = _REST_EPOCHS ** min(failures.in_a_row - _CHANCES + 1, _MOST_RESTS)
            failures.back_in = self._state.epoch + rest
            self.move(example, "failing")
            self._warn(
                "failing",
                f'the example at position {example} of "{self._name}" keeps failing, so it is left out for {rest} '
                f"epochs, or until the run is started again ({self.pool_sizes['failing']} are left out now).",
            )

    def failed_alone(self, example: int) -> bool:
        """Whether its last group failed, and another has been scored since, or the run was started again."""
        return example in self.failures and self.failures[example].in_a_row > 0 and example not in self._failed_lately

    def rate(self, example: int, mean_reward: float) -> None:
        """A group of it was scored."""
        self._failed_lately.clear()
        if failures := self.failures.get(example):
            self._note(example, Failures(owed=failures.owed))
        if self.excluded.get(example) == "failing":
            self.move(example, "normal")
        pools = self._pools
        if pools is None or self.excluded.get(example) == "unusable":
            return
        easy = pools.easy_reward is not None and mean_reward >= pools.easy_reward
        hard = pools.hard_reward is not None and mean_reward <= pools.hard_reward
        self.move(example, "easy" if easy else "hard" if hard else "normal")

    def move(self, example: int, pool: Pool) -> None:
        if self.excluded.get(example, "normal") == pool:
            return
        if example in self.excluded:
            self.pool_sizes[self.excluded.pop(example)] -= 1
        if pool != "normal":
            self.excluded[example] = pool
            self.pool_sizes[pool] += 1
        self._journal.entry.pools.setdefault(self._name, {})[example] = pool
        if failures := self.failures.get(example):
            self._note(example, failures)
        if self.pool_sizes["unusable"] == self._state.examples:
            raise RunError(
                f'none of the {self._state.examples} examples of "{self._name}" is usable. '
                "The warnings above give the reason for each. Once that is mended, they are all tried again."
            )

    def _note(self, example: int, failures: Failures) -> None:
        self.failures[example] = self._journal.entry.failures.setdefault(self._name, {})[example] = failures
        if not (failures.owed or failures.in_a_row):
            del self.failures[example]
        if failures.owed and self.excluded.get(example) not in ("failing", "unusable"):
            self._due.add(example)
        else:
            self._due.discard(example)

    def _readmitted(self, example: int) -> float:
        pool = self.excluded.get(example)
        if pool in ("unusable", "failing"):
            return 0
        if pool is None or self._pools is None:  # pools may have been switched off on resume
            return 1
        return self._pools.easy_share if pool == "easy" else self._pools.hard_share

    def _advance(self, example: int) -> None:
        state = self._state
        if state.returned:
            del state.returned[0]
        elif state.position < self.order.size and (self._max_epochs is None or state.epoch < self._max_epochs):
            state.position += 1
        else:
            self.failures[example].owed -= 1
            self._note(example, self.failures[example])
        self._touch()

    def _begin_epoch(self) -> None:
        state = self._state
        state.epoch, state.position, state.edited = state.epoch + 1, 0, False
        self.order = Order(self._name, state, self._seed)
        self._touch()
        none_else = self.pool_sizes["failing"] + self.pool_sizes["unusable"] == state.examples
        for example, failures in list(self.failures.items()):
            if self.excluded.get(example) == "failing" and (none_else or failures.back_in <= state.epoch):
                self.move(example, "normal")
        if len(self.excluded) == state.examples:
            for example in [example for example, pool in self.excluded.items() if pool in ("easy", "hard")]:
                self.move(example, "normal")
            message = f'every example of "{self._name}" has become easy or hard, so all of them are readmitted.'
            self._warn("readmitted", message)

    def _warn(self, about: str, message: str) -> None:
        self._warnings[about] += 1
        if self._warnings[about].bit_count() == 1:
            self._decisions.append(Warn(message))

    def _touch(self) -> None:
        self._journal.entry.lanes[self._name] = self._state
