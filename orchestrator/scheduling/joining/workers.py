"""A host of workers that joined: its workers are in the pool for as long as they live and its link lasts."""

import anyio
from loguru import logger

from contracts.joining.link import DismissalError, LinkError
from contracts.joining.messages import PACKAGES, Dismissed, Leaving
from orchestrator.protocol.fingerprints import what_changed
from orchestrator.protocol.messages import Failed, Loaded, Report, ScoredGroup
from orchestrator.scheduling.joining.faulty import FailureRun
from orchestrator.scheduling.joining.visit import Visit, refusal
from orchestrator.scheduling.workers.handle import Death
from orchestrator.scheduling.workers.pool import WorkerPool
from orchestrator.scheduling.workers.remote import FromWorker, RemoteWorker, WorkerDied, WorkerLoaded

_DRAIN_POLL_S = 0.1

_Heard = WorkerLoaded | FromWorker | WorkerDied | Leaving


class JoinedWorkers:
    def __init__(self, pool: WorkerPool, visit: Visit) -> None:
        self._pool, self._visit = pool, visit
        self._workers: dict[int, RemoteWorker] = {}
        self._labels: set[str] = set()
        self._leaving = anyio.Event()
        self._scored = 0
        self._failures: dict[str, FailureRun] = {}

    async def attend(self) -> None:
        try:
            with self._pool.routes_sent_to(self._visit.link.put):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._dismiss_when_drained)
                    await self._visit.listen(_Heard, self._hear)
        except* (LinkError, DismissalError):
            self._pool.lose(list(self._workers.values()), Death("blameless", "its host is lost"))
            raise
        finally:
            logger.debug("{} has scored {} groups", self._visit.name, self._scored)

    def _hear(self, message: _Heard) -> None:
        match message:
            case FromWorker() if (worker := self._workers.get(message.number)) and self._pool.listener:
                self._judge(worker.label, message.report)
                self._pool.listener.on_report(worker, message.report)
            case WorkerLoaded() if not self._visit.is_leaving:
                self._admit(message)
            case WorkerDied() if worker := self._workers.pop(message.number, None):
                self._pool.lose([worker], message.death)
            case Leaving():
                self._visit.is_leaving = True
                self._pool.retire(list(self._workers.values()))
                self._leaving.set()

    def _judge(self, label: str, report: Report) -> None:
        """A host that is refused has its groups run again elsewhere, at no cost to their examples."""
        if isinstance(report, ScoredGroup):
            self._scored += 1
            self._failures.pop(label, None)
        elif isinstance(report, Failed) and report.kind in ("error", "timeout"):
            scored = self._pool.scored[label]
            open_groups = sum(worker.open_groups for worker in self._workers.values() if worker.label == label)
            if self._failures.setdefault(label, FailureRun(scored)).blames_host(report, scored, open_groups):
                raise refusal(f'"{label}" keeps failing there, and works elsewhere. The last was {report.summary}')

    def _admit(self, message: WorkerLoaded) -> None:
        label = message.label
        for evaluation in message.uses:
            if not self._pool.has(label, evaluation):
                raise refusal(f'the run has no environment "{label}".')
            if difference := _difference(self._pool.loaded(label, evaluation), message.loaded):
                raise refusal(
                    f'{difference} of "{label}" on that host and on the orchestrator\'s are not the same. Give it the '
                    "same files and packages, and start it in the folder that matches the run's working directory."
                )
        if label not in self._labels:
            self._labels.add(label)
            logger.info("{} has joined, for {}", self._visit.name, label)
        worker = self._workers[message.number] = RemoteWorker(label, message.number, self._visit.link.put)
        self._pool.add(worker, message.uses)

    async def _dismiss_when_drained(self) -> None:
        """The member has the deadline."""
        await self._leaving.wait()
        while any(worker.open_groups for worker in self._workers.values()):
            await anyio.sleep(_DRAIN_POLL_S)
        self._pool.lose(list(self._workers.values()), Death("blameless", "it has left", counts=False))
        self._workers.clear()
        raise DismissalError(Dismissed("its groups are scored"))


def _difference(ours: Loaded, theirs: Loaded) -> str | None:
    counts = [(each.train_examples, each.eval_examples) for each in (ours, theirs)]
    if counts[0] != counts[1] or not (ours.fingerprints and theirs.fingerprints):
        return "the examples"
    if (changed := what_changed(ours.fingerprints, theirs.fingerprints)) == "the code":
        differing = {name for name, _ in ours.fingerprints.code.items() ^ theirs.fingerprints.code.items()}
        # The port has compared these, and only an editable install lists them.
        modules = sorted(name for name in differing if name.partition(".")[0] not in PACKAGES)
        return f"the modules ({', '.join(modules[:5])})" if modules else None
    return changed
