"""A host of workers that joined: its workers are in the pool for as long as they live and its link lasts."""

import anyio
from loguru import logger

from contracts.joining.link import DismissalError
from contracts.joining.messages import Dismissed, Leaving
from orchestrator.protocol.fingerprints import what_changed
from orchestrator.protocol.messages import Loaded, ScoredGroup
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

    async def attend(self) -> None:
        try:
            with self._pool.routes_sent_to(self._visit.link.put):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._dismiss_when_drained)
                    await self._visit.listen(_Heard, self._hear)
        except Exception:  # but not as the orchestrator itself stops
            self._pool.lose(list(self._workers.values()), Death("blameless", "its host is lost"))
            raise
        finally:
            logger.debug("{} has scored {} groups", self._visit.name, self._scored)

    def _hear(self, message: _Heard) -> None:
        match message:
            case FromWorker() if message.number in self._workers and self._pool.listener:
                self._scored += isinstance(message.report, ScoredGroup)
                self._pool.listener.on_report(message.report)
            case WorkerLoaded() if not self._visit.is_leaving:
                self._admit(message)
            case WorkerDied() if worker := self._workers.pop(message.number, None):
                self._pool.lose([worker], message.death)
            case Leaving():
                self._visit.is_leaving = True
                self._pool.retire(list(self._workers.values()))
                self._leaving.set()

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
        self._workers.clear()
        raise DismissalError(Dismissed("its groups are scored"))


def _difference(ours: Loaded, theirs: Loaded) -> str | None:
    counts = [(each.train_examples, each.eval_examples) for each in (ours, theirs)]
    if counts[0] != counts[1] or not (ours.fingerprints and theirs.fingerprints):
        return "the examples"
    if (changed := what_changed(ours.fingerprints, theirs.fingerprints)) == "the code":
        modules = sorted({name for name, _ in ours.fingerprints.code.items() ^ theirs.fingerprints.code.items()})
        return f"the modules ({', '.join(modules[:5])})"
    return changed
