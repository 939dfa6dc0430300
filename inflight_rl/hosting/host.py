"""Runs workers as the orchestrator does, and relays between them and the run."""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import anyio
from loguru import logger

from contracts.config import Config, load_config
from contracts.config.env import EnvConfig
from contracts.joining.address import RunAddress
from contracts.joining.fetching import fetching, local_values
from contracts.joining.link import Link
from contracts.joining.member import Member
from contracts.joining.messages import Welcome
from inflight_common.errors import ConfigError
from inflight_common.http import Connections
from inflight_rl.hosting.reach import Reach
from orchestrator.protocol.messages import Drop, Heartbeat, Loaded, Report, RunRollout, ScoredGroup, SetRoutes
from orchestrator.scheduling.workers.handle import Death, Worker
from orchestrator.scheduling.workers.pool import WorkerPool
from orchestrator.scheduling.workers.remote import FromWorker, ToWorker, WorkerDied, WorkerLoaded


class WorkerHost(Member):
    """Its workers last for one link. The run has given their groups to others by the next, and may have been edited."""

    role = "worker"

    def __init__(self, address: RunAddress, scratch: Path, labels: Sequence[str], workers: int | None) -> None:
        super().__init__(address, scratch)
        self._labels, self._count = labels, workers

    async def serve(self, link: Link, welcome: Welcome) -> None:
        lives, reach = dict[int, Worker](), Reach()
        os.environ.update(welcome.variables)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._work, link, welcome, lives, reach)
            while True:
                match message := await link.receive(ToWorker | SetRoutes):
                    case ToWorker() if worker := lives.get(message.number):
                        worker.send(command := message.command)
                        if isinstance(command, RunRollout):
                            reach.needs[command.group_id] = command.min_version, command.max_version
                        elif isinstance(command, Drop):
                            reach.needs.pop(command.group_id, None)
                    case SetRoutes():
                        reach.set_routes(message)

    async def drained(self) -> None:
        await anyio.sleep(math.inf)  # only the orchestrator can tell, and then it dismisses us

    async def _work(self, link: Link, welcome: Welcome, lives: dict[int, Worker], reach: Reach) -> None:
        values = await fetching(self.address, lambda files: local_values(files, welcome, self.scratch, tensors=False))
        config = load_config(values)
        trained, evaluated = self._chosen(config)
        key, lineage, host = self.address.key, welcome.lineage, self.address.host
        async with Connections(loopback=host) as client:
            await reach.until_of_use(client, config)
            pool = WorkerPool(
                config, trained, evaluated, key=key, lineage=lineage, logs=self.logs, registry=None, joined_to=host
            )
            reach.lead_to(pool.set_routes)
            numbers = count()
            for worker in pool.own:
                worker.listener = _Relay(link, pool.uses_of(worker), lives, numbers, reach)
            async with pool.running():
                logger.info("running {}", ", ".join(dict.fromkeys(worker.label for worker in pool.own)))
                await reach.watch(client, config)

    def _chosen(self, config: Config) -> tuple[list[EnvConfig], list[EnvConfig]]:
        """Those to train on, and those to evaluate."""
        both = config.orchestrator.env, config.orchestrator.evaluated_envs
        envs = {env.label: env for each in both for env in each}
        for label in self._labels:
            if label not in envs:
                raise ConfigError(f'--env: the run has no environment "{label}". Choose from {", ".join(envs)}.')
        for label in self._labels or envs:
            if reason := envs[label].stays_local:
                logger.warning('"{}" runs only on the orchestrator\'s host, since {}.', label, reason)
        trained, evaluated = (
            [
                env.model_copy(update={"workers": self._count or env.workers})
                for env in each
                if env.label in (self._labels or envs) and not env.stays_local
            ]
            for each in both
        )
        if not (trained or evaluated):
            raise ConfigError("there is no environment that this host could run. The warnings above say why.")
        return trained, evaluated


class _Relay:
    """One worker's listener."""

    def __init__(
        self, link: Link, uses: list[bool], lives: dict[int, Worker], numbers: Iterator[int], reach: Reach
    ) -> None:
        self._link, self._uses, self._lives, self._numbers = link, uses, lives, numbers
        self._number, self._reach = -1, reach

    def on_report(self, worker: Worker, report: Report) -> None:
        if isinstance(report, Loaded):
            self._number = next(self._numbers)
            self._lives[self._number] = worker
            self._link.put(WorkerLoaded(self._number, worker.label, self._uses, report))
        elif not isinstance(report, Heartbeat):
            self._link.put(FromWorker(self._number, report))
            if isinstance(report, ScoredGroup):
                self._reach.needs.pop(report.group_id, None)

    def on_restart(self, worker: Worker, death: Death) -> None:
        if self._lives.pop(self._number, None):
            self._reach.needs.clear()  # its groups go elsewhere, and the others' next rollouts tell theirs again
            self._link.put(WorkerDied(self._number, death))
