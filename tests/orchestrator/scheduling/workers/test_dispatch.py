"""The dispatcher and real `Standby`s, joined by links that deliver in order but at any time."""

import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest

from contracts.config.orchestrator import OrchestratorConfig
from orchestrator.protocol.messages import Drop, Ended, LendSlot, RunRollout, SlotsReport
from orchestrator.scheduling.workers.dispatch import Dispatcher, standby_slots
from orchestrator.worker.standby import Standby

pytestmark = [pytest.mark.quick, pytest.mark.anyio]

SLOTS, SIZE = 128, 8
STANDBY = standby_slots(OrchestratorConfig(max_inflight_rollouts=SLOTS))


class Remote:
    def __init__(self):
        self.commands, self.reports, self.running = deque(), deque(), []
        self.send, self.standby = self.commands.append, Standby(self.reports.append)
        self.standby.run = self.running.append

    def obey(self):
        match command := self.commands.popleft():
            case RunRollout():
                self.standby.offer(command)
            case LendSlot():
                self.standby.lend()
            case Drop(group_id):
                self.standby.drop(group_id)
                for job in [job for job in self.running if job.group_id == group_id]:
                    self.running.remove(job)
                    self.standby.free()
            case _:
                self.standby.note_spare(command.spare)

    def end(self, rng):
        job = self.running.pop(rng.randrange(len(self.running)))
        self.standby.free()
        self.standby.report(Ended(job.group_id, job.index))


class Run:
    def __init__(self, seed, workers, groups):
        self.rng, self.dispatcher, self.workers = (
            random.Random(seed),
            Dispatcher(SLOTS),
            [Remote() for _ in range(workers)],
        )
        self.unstarted = deque((group, index) for group in range(groups) for index in range(SIZE))
        self.places, self.open = {}, set()
        self.fill()

    def fill(self):
        while self.unstarted and len(self.open) < SLOTS + STANDBY:
            self.open.add(rollout := self.unstarted.popleft())
            worker = self.places.setdefault(
                rollout[0], self.rng.choices(self.workers, [8, 2, 1][: len(self.workers)])[0]
            )
            job = {"group_size": SIZE, "example": 0, "evaluation": False, "server": None, "min_version": 0}
            self.dispatcher.start(worker, RunRollout(group_id=rollout[0], index=rollout[1], max_version=None, **job))

    def hear(self, worker):
        report = worker.reports.popleft()
        if isinstance(report, SlotsReport):
            self.dispatcher.hear(worker, report, spare=not self.unstarted and len(self.open) < SLOTS)
        else:
            self.open.discard((report.group_id, report.index))
        self.fill()

    def forget_groups(self, groups):
        self.open = {each for each in self.open if each[0] not in groups}
        self.unstarted = deque(each for each in self.unstarted if each[0] not in groups)

    def fault(self):
        group = self.rng.choice(sorted(self.open))[0]
        worker = self.places[group]
        if self.rng.random() < 0.8:
            self.forget_groups({group})
            self.dispatcher.drop(group)
            worker.send(Drop(group))
        else:
            self.forget_groups({group for group, each in self.places.items() if each is worker})
            self.workers[self.workers.index(worker)] = Remote()
            self.dispatcher.forget(worker)
        self.fill()

    def settle(self):
        """Delivers everything, also what waits for a timer."""
        while any(each.standby.flush() or each.commands or each.reports for each in self.workers):
            for worker in self.workers:
                while worker.commands:
                    worker.obey()
                while worker.reports:
                    self.hear(worker)

    @property
    def running(self):
        return sum(len(each.running) for each in self.workers)


@pytest.mark.parametrize("seed", range(12))
async def test_slots_are_never_exceeded_never_idle_while_a_rollout_waits_and_never_lost(seed, monkeypatch):
    monkeypatch.setattr("orchestrator.scheduling.workers.dispatch._OVERDUE_S", -1 if seed % 4 == 0 else 1e9)
    run = Run(seed, 1 + seed % 3, groups=150)
    while run.open:
        worker, draw = run.rng.choice(run.workers), run.rng.random()
        if draw < 0.002:
            run.fault()
        elif draw < 0.02:
            run.settle()
            assert run.running == min(SLOTS, len(run.open))
        elif draw < 0.4 and worker.commands:
            worker.obey()
        elif draw < 0.8 and worker.reports:
            run.hear(worker)
        elif draw > 0.8 and worker.running:
            worker.end(run.rng)
        assert run.running <= SLOTS
    run.settle()
    assert run.dispatcher._free == SLOTS


async def test_a_busy_worker_refills_a_slot_before_it_reports():
    run = Run(0, 1, groups=50)
    run.settle()
    [worker] = run.workers
    worker.end(run.rng)
    assert (run.running, list(worker.reports)) == (SLOTS, [])
    worker.end(run.rng)
    assert (run.running, worker.reports[0]) == (SLOTS, SlotsReport(freed=0, taken=2))


async def test_a_standby_behind_slow_rollouts_gets_a_slot_from_a_worker_that_refills_its_own(monkeypatch):
    run = Run(0, 2, groups=0)
    quick, slow = run.workers
    run.unstarted += [(group, index) for group in range(200) for index in range(SIZE)]
    run.places = {group: slow if group in (0, 1, 2, 3, 16) else quick for group in range(200)}
    run.fill()
    run.settle()
    assert len(slow.running) == 32
    monkeypatch.setattr("orchestrator.scheduling.workers.dispatch._OVERDUE_S", -1)
    for _ in range(16):
        quick.end(run.rng)
        run.settle()
    assert len(slow.running) == 40


async def test_with_slots_to_spare_a_group_is_reported_once_with_the_time_that_its_slots_were_free(monkeypatch):
    run = Run(0, 1, groups=1)
    run.settle()
    [worker] = run.workers
    worker.standby.note_spare(True)
    for now_s in range(SIZE):
        assert not worker.reports
        monkeypatch.setattr("orchestrator.worker.standby.clock", SimpleNamespace(now=partial(float, now_s)))
        worker.end(run.rng)
    assert (worker.reports[0], len(worker.reports)) == (SlotsReport(SIZE, 0, idle_s=28.0), 1 + SIZE)
