"""A worker's side of `scheduling/workers/dispatch.py`: its rollouts on standby, and when it reports."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable

from inflight_common.runtime import clock
from orchestrator.protocol.messages import Ended, Report, RunRollout, ScoredGroup, SlotsReport

_LONGEST_DELAY_S = 0.2


class Standby:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self.run: Callable[[RunRollout], None] = lambda job: None
        # Scoring waits for the report, since code that runs many times in a row is several times as quick.
        self.on_reported: Callable[[Ended], None] = lambda ended: None
        self._send = send
        self._waiting = deque[RunRollout]()
        self._held: list[Report] = []
        self._freed = self._taken = 0
        self._freed_at_s = 0.0  # summed
        self._are_spare = False
        self._unended = Counter[int]()  # by group
        self._timer: asyncio.TimerHandle | None = None

    def offer(self, job: RunRollout) -> None:
        self._unended.setdefault(job.group_id, job.group_size)
        if job.standby:
            self._waiting.append(job)
            self._are_spare = False
        else:
            self.run(job)

    def lend(self) -> None:
        self._taken -= 1  # the orchestrator has counted this one itself
        self.free()

    def note_spare(self, spare: bool) -> None:
        self._are_spare = spare
        self.flush()

    def free(self) -> None:
        if self._waiting:
            self._taken += 1
            self.run(self._waiting.popleft())
        else:
            self._freed += 1
            self._freed_at_s += clock.now()
        self._send_in_time()

    def drop(self, group_id: int) -> None:
        kept = deque(job for job in self._waiting if job.group_id != group_id)
        self._taken += len(self._waiting) - len(kept)
        self._waiting = kept
        del self._unended[group_id]
        self.flush()

    def report(self, report: Report) -> None:
        self._held.append(report)
        if isinstance(report, Ended):
            self._unended[report.group_id] -= 1
            self._send_in_time(group_waits=self._unended[report.group_id] <= 0)
        elif isinstance(report, ScoredGroup):
            del self._unended[report.group_id]
            self._send_in_time(group_waits=True)
        else:
            self.flush()

    def _send_in_time(self, group_waits: bool = False) -> None:
        """With rollouts on standby, once half of them have started, so that more come before the rest have.

        With slots to spare, once a group is whole, or with the next heartbeat.
        """
        is_stocked = self._taken < len(self._waiting) and not self._freed
        if not (is_stocked or (self._are_spare and not group_waits)):
            self.flush()
        elif is_stocked and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_DELAY_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._freed or self._taken:
            self._send(SlotsReport(self._freed, self._taken, self._freed * clock.now() - self._freed_at_s))
        for report in self._held:
            self._send(report)
            if isinstance(report, Ended):
                self.on_reported(report)
        self._held, self._freed, self._freed_at_s, self._taken, self._timer = [], 0, 0.0, 0, None
