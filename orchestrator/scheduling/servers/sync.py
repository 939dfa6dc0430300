"""Keeps one server at the version the fleet wants of it, and out of the routes whenever it can't be trusted."""

import time
from collections.abc import Callable
from functools import partial

import anyio
from loguru import logger

from contracts.config import Config
from contracts.config.inference import InferenceConfig
from contracts.records import weights_label
from inflight_common.errors import RunError, leaf_errors
from inflight_common.runtime import clock
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.servers.backend import ADAPTER, BackendClient, ServerError, StagingError
from orchestrator.scheduling.servers.checksums import LiveWeightsCheck
from orchestrator.scheduling.servers.fleet import Fleet, Server
from orchestrator.scheduling.servers.probes import ProbeCheck
from orchestrator.scheduling.servers.transfer import WeightTransfer

_CHECK_INTERVAL_S = 1.0
_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 2.0


class ServerSync:
    def __init__(
        self,
        server: Server,
        backend: BackendClient,
        transfer: WeightTransfer,
        fleet: Fleet,
        config: Config,
        lineage: str,
    ) -> None:
        self._server, self._backend, self._transfer = server, backend, transfer
        self._fleet, self._config, self._lineage = fleet, config, lineage
        self._probes = ProbeCheck(server.url)
        self._live_weights = LiveWeightsCheck(server.url, config.inference.weight_check_share)
        self._base_model = ""
        self._has_joined = False
        self._unstaged_since: float | None = None
        self._backoff_s = _FIRST_BACKOFF_S

    async def run(self) -> None:
        while True:
            try:
                await self._join()
                while True:
                    await self._check_and_update()
            except* ServerError as errors:
                self._mark_unhealthy(str(leaf_errors(errors)[0]))
            await self._back_off()

    async def _join(self) -> None:
        model = await self._backend.model()
        self._base_model, self._server.max_model_len = model.id, model.max_model_len
        # Weights that we did not see it load are not trusted, whatever their label: a crash may have cut a load short.
        untouched = await self._backend.has_base_weights()
        self._server.copies = await self._backend.copies()
        self._probes = ProbeCheck(self._server.url)
        self._live_weights.forget()
        self._unstaged_since = None
        await self._load(self._fleet.target(self._server), untouched)
        if self._has_joined:
            logger.info("{} is back, serving version {}", self._server.url, self._server.version)
            return
        self._has_joined = True
        if model.max_model_len not in (None, self._config.model.max_seq_len):
            logger.warning(
                "{} has a context of {} tokens, and model.max_seq_len is {}. Start it with --max-model-len to match.",
                *(self._server.url, model.max_model_len, self._config.model.max_seq_len),
            )
        if await self._backend.controls_are_open():
            logger.warning(
                "anyone who can reach {} can replace its weights: its reload routes ask for no key. "
                "Start it with `inference CONFIG`, which guards them.",
                self._server.url,
            )

    async def _check_and_update(self) -> None:
        server = self._server
        with anyio.move_on_after(_CHECK_INTERVAL_S):
            await server.wakeup.until(lambda: server.complaint or self._fleet.target(server) != server.version)
        assert server.version is not None
        if server.complaint and server.complaint.overloaded:
            await self._back_off()  # its running calls go on meanwhile
        elif not server.complaint:
            self._backoff_s = _FIRST_BACKOFF_S
        if server.complaint or self._fleet.target(server) == server.version:
            if (label := await self._backend.label()) != weights_label(self._lineage, server.version):
                raise ServerError(f'its weights changed to "{label}": it was restarted, or another run is using it')
            if complaint := server.complaint:
                logger.debug("{} was out for a moment, since {}", server.url, complaint.reason)
                server.complaint = None
                self._fleet.announce()
        if (target := self._fleet.target(server)) != server.version:
            if target < server.version:  # it takes over an evaluation, and its running calls need the newer weights
                server.version = None
                self._fleet.announce(lost=server)
            try:
                await self._load(target)
                self._unstaged_since = None
            except* StagingError as errors:
                if self._unstaged_since is None:
                    self._unstaged_since = clock.now()
                    logger.warning("{} serves on with older weights, since {}", server.url, leaf_errors(errors)[0])
                if (
                    server.version is None
                    or clock.now() - self._unstaged_since > self._config.inference.outage_timeout_s
                ):
                    raise
                server.loading = None
                self._fleet.announce()
                await anyio.sleep(_MAX_BACKOFF_S)

    async def _load(self, version: int, untouched: bool = False) -> None:
        try:
            await self._swap_weights(version, untouched)
        except* StagingError:
            raise
        except* (ServerError, RunError):
            if self._server.version is not None:  # it runs again, perhaps on half of each version
                self._server.version, self._server.trouble = None, "a reload failed"
                self._fleet.announce(lost=self._server)
            await self._transfer.check(version)
            raise

    async def _swap_weights(self, version: int, untouched: bool) -> None:
        server, started = self._server, time.monotonic()
        server.loading = version
        self._fleet.announce()
        path, manifest, published = await self._transfer.stage(version)
        is_adapter = bool(manifest and manifest.adapter)
        model = ADAPTER if is_adapter else self._base_model
        weights = None if is_adapter or (untouched and not version) else path
        check = partial(self._live_weights.check, version, published, partial(self._backend.checksums, is_adapter))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_health)  # a frozen server should not cost the whole reload timeout
            await self._backend.load(
                weights_label(self._lineage, version), weights, path if is_adapter else None, check
            )
            if manifest and manifest.probe:
                server.probe_gap = self._probes.check(manifest, await self._backend.score(model, manifest.probe.ids))
            tasks.cancel_scope.cancel()
        server.model, server.version, server.loading = model, version, None
        server.reload_s = time.monotonic() - started
        logger.debug("{} serves version {} after {:.2f} s", server.url, version, server.reload_s)
        self._fleet.announce()

    async def _watch_health(self) -> None:
        while True:
            await anyio.sleep(_CHECK_INTERVAL_S)
            await self._backend.check_health()

    def _mark_unhealthy(self, reason: str) -> None:
        server = self._server
        if server.version is not None or (server.loading is not None and reason != server.trouble):
            logger.warning("{} is unhealthy, and gets no calls: {}", server.url, reason)
        server.version = server.loading = server.complaint = None
        server.trouble = reason
        self._fleet.announce(lost=server)

    async def _back_off(self) -> None:
        await anyio.sleep(self._backoff_s)
        self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S if self._has_joined else _FIRST_BACKOFF_S)


async def _comes_back_by_loading(fleet: Fleet, config: InferenceConfig) -> bool:
    """A reload that is under way has its own deadline, which may be longer than an outage's."""
    loading = {server for server in fleet.servers.values() if server.loading is not None}

    def has_ended() -> bool:
        loading.difference_update([server for server in loading if server.loading is None])
        return bool(fleet.routes) or not loading

    with anyio.move_on_after(config.reload_timeout_s):
        await fleet.changed.until(has_ended)
    return bool(fleet.routes)


async def watch_for_outage(fleet: Fleet, config: InferenceConfig, is_restarting: Callable[[], bool] = bool) -> None:
    """Ends the run when no server has taken calls for too long. One that is being restarted gets a start's time."""

    def has_changed() -> bool:
        return bool(fleet.routes) or (not starting and is_restarting())

    starting = True
    while True:
        key = "start_timeout_s" if starting else "outage_timeout_s"
        wait = Wait("an inference server", getattr(config, key), f"Start one, or raise inference.{key}.")
        try:
            await wait.until(has_changed, poll_s=0.1)
        except RunError as error:
            if not await _comes_back_by_loading(fleet, config):
                servers = fleet.servers.values()
                causes = [f"{s.url}: {s.complaint.reason if s.complaint else s.trouble}" for s in servers]
                raise RunError(f"{error} ({'; '.join(causes) or 'none has joined'})") from None
        starting = not fleet.routes
        await fleet.changed.until(lambda: not fleet.routes)
