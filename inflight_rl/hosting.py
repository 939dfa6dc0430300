"""`rl worker --join URL`: runs workers as the orchestrator does, and relays between them and the run."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import anyio
from loguru import logger

from contracts.config import Config, load_config
from contracts.config.env import EnvConfig
from contracts.joining.address import RunAddress
from contracts.joining.fetching import fetching, local_values
from contracts.joining.link import Link, LinkError
from contracts.joining.member import Member
from contracts.joining.messages import Welcome
from inflight_common.errors import ConfigError
from inflight_common.http import Connections, TransportError
from inflight_common.runtime import clock
from orchestrator.protocol.messages import Heartbeat, Loaded, Report, SetRoutes
from orchestrator.scheduling.workers.handle import Death, Worker, WorkerHandle
from orchestrator.scheduling.workers.pool import WorkerPool
from orchestrator.scheduling.workers.remote import FromWorker, ToWorker, WorkerDied, WorkerLoaded

_CHECK_INTERVAL_S = 2


class WorkerHost(Member):
    """Its workers last for one link. The run has given their groups to others by the next, and may have been edited."""

    role = "worker"

    def __init__(self, address: RunAddress, scratch: Path, labels: Sequence[str], workers: int | None) -> None:
        super().__init__(address, scratch)
        self._labels, self._count = labels, workers
        self._lives: dict[int, WorkerHandle] = {}
        self._routes = SetRoutes([], [])
        self._pool: WorkerPool | None = None

    async def serve(self, link: Link, welcome: Welcome) -> None:
        self._lives, self._routes, self._pool = {}, SetRoutes([], []), None
        os.environ.update(welcome.variables)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._work, link, welcome)
            while True:
                match message := await link.receive(ToWorker | SetRoutes):
                    case ToWorker() if worker := self._lives.get(message.number):
                        worker.send(message.command)
                    case SetRoutes():
                        self._routes = message
                        if self._pool:
                            self._pool.set_routes(message)

    async def drained(self) -> None:
        await anyio.sleep(math.inf)  # only the orchestrator can tell, and then it dismisses us

    async def _work(self, link: Link, welcome: Welcome) -> None:
        values = await fetching(self.address, lambda files: local_values(files, welcome, self.scratch, tensors=False))
        config = load_config(values)
        trained, evaluated = self._chosen(config)
        key, lineage, host = self.address.key, welcome.lineage, self.address.host
        async with Connections(loopback=host) as client:
            await self._check_servers(client, config, {}, patience_s=0)
            pool = self._pool = WorkerPool(
                config, trained, evaluated, key=key, lineage=lineage, logs=self.logs, registry=None, joined_to=host
            )
            pool.set_routes(self._routes)
            numbers, failing = count(), dict[str, float]()
            for worker in pool.own:
                worker.listener = _Relay(link, worker, pool.uses_of(worker), self._lives, numbers)
            async with pool.running():
                logger.info("running {}", ", ".join(dict.fromkeys(worker.label for worker in pool.own)))
                # By then the orchestrator has found a server that is down for everyone.
                patience_s = config.inference.health_timeout_s + 2 * config.cluster.link_timeout_s
                while True:
                    await anyio.sleep(_CHECK_INTERVAL_S)
                    await self._check_servers(client, config, failing, patience_s)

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

    async def _check_servers(
        self, client: Connections, config: Config, failing_since: dict[str, float], patience_s: float
    ) -> None:
        """A group stays on its worker, so a host that can't reach a server would hold up the run."""
        urls, started, reached = {route.url for route in self._routes.routes}, clock.now(), set[str]()

        async def check(url: str) -> None:
            with anyio.move_on_after(config.cluster.link_timeout_s), suppress(TransportError):
                await client.request("GET", url.removesuffix("/v1") + "/health")
                reached.add(url)

        async with anyio.create_task_group() as tasks:
            for url in urls:
                tasks.start_soon(check, url)
        for url in reached:
            failing_since.pop(url, None)
        for url in sorted(urls - reached):
            if clock.now() - failing_since.setdefault(url, started) >= patience_s:
                problem = f"this host can't reach the server {url}. Open its port, or set its inference.host"
                logger.warning("{}.", problem)
                await anyio.sleep(0 if patience_s else config.cluster.link_timeout_s)
                raise LinkError(problem)


class _Relay:
    """One worker's listener."""

    def __init__(
        self, link: Link, worker: WorkerHandle, uses: list[bool], lives: dict[int, WorkerHandle], numbers: Iterator[int]
    ) -> None:
        self._link, self._worker, self._uses, self._lives, self._numbers = link, worker, uses, lives, numbers
        self._number = -1

    def on_report(self, report: Report) -> None:
        if isinstance(report, Loaded):
            self._number = next(self._numbers)
            self._lives[self._number] = self._worker
            self._link.put(WorkerLoaded(self._number, self._worker.label, self._uses, report))
        elif not isinstance(report, Heartbeat):
            self._link.put(FromWorker(self._number, report))

    def on_restart(self, worker: Worker, death: Death) -> None:
        if self._lives.pop(self._number, None):
            self._link.put(WorkerDied(self._number, death))
