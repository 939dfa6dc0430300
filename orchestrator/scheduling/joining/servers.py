"""A server that joined: in the fleet for as long as its link lasts, and kept in sync as any other."""

from itertools import count

import anyio
from anyio.abc import TaskGroup
from loguru import logger

from contracts.config import Config
from contracts.config.section import server_url
from contracts.joining.messages import Leaving, Serving, Stage, Staged
from contracts.store.folder import RunFolder
from inflight_common.errors import CrashError, RunError, leaf_errors
from inflight_common.http import Connections
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.scheduling.joining.visit import Visit, refusal
from orchestrator.scheduling.servers.backend import ServerError, StagingError
from orchestrator.scheduling.servers.fleet import Fleet, Server
from orchestrator.scheduling.servers.sync import ServerSync
from orchestrator.scheduling.servers.transfer import StagedWeights, check_published, described
from orchestrator.scheduling.servers.vllm import VllmClient

_RETRY_S = 0.2
_LATE_VERSIONS = 5  # in a row, before a warning


class JoinedServer:
    """It is its own `WeightTransfer`: the member fetches a version, and says where it has put it."""

    def __init__(self, config: Config, folder: RunFolder, fleet: Fleet, visit: Visit) -> None:
        self._config, self._folder, self._fleet, self._visit = config, folder, fleet, visit
        self._server: Server | None = None
        self._requests = count()
        self._answer = Staged(-1)
        self._answered = Wakeup()

    async def attend(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                await self._visit.listen(Serving | Staged | Leaving, lambda message: self._hear(message, tasks))
        finally:
            if self._server:
                self._fleet.remove(self._server)

    async def stage(self, version: int) -> StagedWeights:
        request, timeout_s = next(self._requests), self._config.inference.start_timeout_s
        self._visit.link.put(Stage(request, version))
        with anyio.move_on_after(timeout_s):
            await self._answered.until(lambda: self._answer.request == request)
        if self._answer.request != request:
            raise StagingError(f"version {version} did not reach it in {timeout_s:g} s (inference.start_timeout_s)")
        if self._answer.damaged:
            await check_published(self._folder.weights, version)
        if self._answer.failure:
            raise StagingError(f"version {version} did not reach it: {self._answer.failure}")
        return described(self._folder.weights, version, self._answer.path)

    async def check(self, version: int) -> None:
        """The member has compared its copy with the checksums, so the files are not at fault."""

    def _hear(self, message: Serving | Staged | Leaving, tasks: TaskGroup) -> None:
        match message:
            case Serving():
                tasks.start_soon(self._keep_in_sync, message)
            case Staged():
                self._answer = message
                self._answered.notify()
            case Leaving():
                self._visit.is_leaving = True
                if self._server:
                    self._server.draining = True
                    self._fleet.announce()

    async def _keep_in_sync(self, serving: Serving) -> None:
        config, visit = self._config, self._visit
        host = f"[{visit.host}]" if ":" in visit.host else visit.host
        try:
            url = server_url(serving.url or f"http://{host}:{serving.port}")
        except ValueError as error:
            raise refusal(str(error)) from None
        visit.name = f"the server {url}"
        try:
            async with Connections() as client, anyio.create_task_group() as tasks:
                backend = VllmClient(client, url, self._folder.key(config), config.inference)
                await self._await_room(backend)
                server = self._server = self._fleet.add(url)
                server.draining = visit.is_leaving
                tasks.start_soon(self._follow_pace, server)
                await ServerSync(server, backend, self, self._fleet, config, self._folder.lineage).run()
        except* CrashError:  # the run's own files are damaged
            raise
        except* RunError as errors:  # anyone with the key may bring a server, and a wrong one must not end the run
            raise refusal(str(leaf_errors(errors)[0])) from None

    async def _await_room(self, backend: VllmClient) -> None:
        """Until it answers, and an earlier link of its own has timed out."""
        problem = "it gave no answer"
        with anyio.move_on_after(2 * self._config.cluster.link_timeout_s):
            while True:
                try:
                    await backend.check_health()
                    if backend.url not in self._fleet.servers:
                        return
                    problem = "the run has another server at that address"
                except ServerError as error:
                    problem = str(error)
                await anyio.sleep(_RETRY_S)
        raise RunError(
            f"at {backend.url}, {problem}. The orchestrator and the workers have to reach it: open its port, choose "
            "another with --inference.port, or give its address with --advertise."
        )

    async def _follow_pace(self, server: Server) -> None:
        """New groups wait for a server that kept up last time, and for no longer than the quickest reload takes."""
        fleet, late = self._fleet, 0
        await fleet.changed.until(lambda: server.version is not None)
        logger.info("{} has joined, serving version {}", server.url, server.version)
        while True:
            version = server.version
            await fleet.changed.until(lambda: fleet.ahead_of(server) or server.version != version)  # noqa: B023
            with anyio.move_on_after(
                min((each.reload_s or 0 for each in fleet.ahead_of(server)), default=None)
            ) as grace:
                await fleet.changed.until(lambda: not fleet.ahead_of(server))
            server.lagging, version = grace.cancelled_caught, server.version
            fleet.changed.notify()
            late = late + 1 if server.lagging else 0
            if late == _LATE_VERSIONS:
                logger.warning(
                    "{} takes {:.1f} s to get and load a version, so the others go on without it. It gets only the "
                    "groups that max_staleness lets open on its older weights.{}",
                    *(server.url, server.reload_s or 0),
                    ' Set weights.transfer = "patches".' * (self._config.weights.transfer == "whole"),
                )
            await fleet.changed.until(lambda: not (server.lagging and server.version == version))  # noqa: B023
