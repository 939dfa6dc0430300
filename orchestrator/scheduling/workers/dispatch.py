"""Lends the run's slots to the workers, so that a busy worker can refill one without asking.

The scheduler starts a few more rollouts than there are slots. Those go to their workers on standby, and one of them
starts the moment that another rollout of that worker ends. The worker then reports in batches. With none on standby it
gives the slot back at once, unless it has been told that slots are spare. So no more rollouts run than there are slots,
and no slot is idle while a rollout waits.
"""

from collections import defaultdict, deque
from dataclasses import dataclass

from contracts.config.orchestrator import OrchestratorConfig
from inflight_common.runtime import clock
from orchestrator.protocol.messages import LendSlot, RunRollout, SlotsReport, SlotsSpare
from orchestrator.scheduling.workers.handle import Worker

_SLOTS_A_STANDBY = 32  # in the run
_HELD_A_STANDBY = 16  # on one worker, so that a standby waits for a small part of a rollout's time
_OVERDUE_S = 2.0  # its worker's rollouts may all be slow ones


def standby_slots(config: OrchestratorConfig) -> int:
    """None with a limit on a rate, since rollouts that have waited may start all at once."""
    is_paced = any(env.max_rollouts_per_s for env in (*config.env, *config.evaluated_envs))
    return 0 if is_paced else config.slots // _SLOTS_A_STANDBY


@dataclass(slots=True)
class _Account:
    held: int = 0
    standby: int = 0  # as far as is known here
    moved_s: float = 0.0  # when its queue began, or last got shorter by itself


class Dispatcher:
    def __init__(self, slots: int) -> None:
        self._free = slots
        self._told_spare: set[Worker] = set()
        self._accounts: dict[Worker, _Account] = defaultdict(_Account)
        self._with_standby: dict[Worker, _Account] = {}  # the longest unmoved first
        self._queue = deque[tuple[Worker, RunRollout]]()  # in order, or a worker with no slot would never get one

    def start(self, worker: Worker, job: RunRollout) -> None:
        self._queue.append((worker, job))
        self._dispatch()

    def hear(self, worker: Worker, report: SlotsReport, spare: bool) -> None:
        if spare and worker not in self._told_spare:
            self._told_spare.add(worker)
            worker.send(SlotsSpare(True))
        account = self._accounts[worker]
        account.held -= report.freed
        self._free += report.freed
        if report.taken:
            self._with_standby.pop(worker, None)
            self._count_standby(worker, account, -report.taken)
        self._dispatch()

    @property
    def has_told_spare(self) -> bool:
        return bool(self._told_spare)

    def want_slots(self) -> None:
        while self._told_spare:
            self._told_spare.pop().send(SlotsSpare(False))

    def drop(self, group_id: int) -> None:
        self._queue = deque(each for each in self._queue if each[1].group_id != group_id)
        self._dispatch()

    def forget(self, worker: Worker) -> None:
        """It has lost all that it was sent."""
        self._free += self._accounts.pop(worker, _Account()).held
        self._with_standby.pop(worker, None)
        self._told_spare.discard(worker)
        self._queue = deque(each for each in self._queue if each[0] is not worker)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queue or (self._free and self._with_standby):
            oldest = next(iter(self._with_standby.items()), None)
            if oldest and (not self._queue or clock.now() - oldest[1].moved_s > _OVERDUE_S):
                if not self._free:  # with no more on standby, another worker soon gives a slot back
                    return
                worker, account = oldest
                self._free, account.held = self._free - 1, account.held + 1
                self._count_standby(worker, account, -1)
                worker.send(LendSlot())
                continue
            worker, job = self._queue[0]
            account = self._accounts[worker]
            if self._free:
                self._free, account.held = self._free - 1, account.held + 1
            elif account.standby < account.held // _HELD_A_STANDBY:
                job.standby = True
                self._count_standby(worker, account, 1)
            else:
                return
            self._queue.popleft()
            worker.send(job)

    def _count_standby(self, worker: Worker, account: _Account, change: int) -> None:
        account.standby += change
        if account.standby <= 0:
            self._with_standby.pop(worker, None)
        elif worker not in self._with_standby:
            self._with_standby[worker], account.moved_s = account, clock.now()
