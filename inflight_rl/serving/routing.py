"""Keeps the workers' routes to the servers that answer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from contracts.config import Config
from inflight_common.errors import ConfigError
from inflight_common.http import Connections
from inflight_common.runtime.doing import doing
from inflight_rl.serving.servers import ChosenServers
from orchestrator.scheduling.servers.backend import ADAPTER, ServerError
from orchestrator.scheduling.servers.fleet import Fleet, Server
from orchestrator.scheduling.servers.sync import watch_for_outage
from orchestrator.scheduling.servers.vllm import VllmClient
from orchestrator.scheduling.workers.pool import WorkerPool

_RETRY_S = 0.2
_FIRST_ANSWER_S = 15  # of a server that should be up already


@asynccontextmanager
async def routing(config: Config, servers: ChosenServers, version: int, pool: WorkerPool) -> AsyncIterator[Fleet]:
    """Enters once the workers have loaded and a server takes their calls."""
    inference = config.inference
    if servers.is_running and "start_timeout_s" not in inference.model_fields_set:
        inference = inference.model_copy(update={"start_timeout_s": _FIRST_ANSWER_S})
    async with pool.running(), Connections() as client, anyio.create_task_group() as background:
        fleet = Fleet(servers.urls, version, pool.set_routes)
        for server in fleet.servers.values():
            background.start_soon(_keep_routed, server, servers, version, fleet, client, config)
        background.start_soon(watch_for_outage, fleet, inference)
        doing("waiting for the server" if servers.is_running else "loading the model")
        await fleet.changed.until(lambda: fleet.routes)
        doing("")
        yield fleet
        background.cancel_scope.cancel()


async def _keep_routed(
    server: Server, servers: ChosenServers, version: int, fleet: Fleet, client: Connections, config: Config
) -> None:
    """Keeps a server in the routes for as long as it answers. It is never told to change its weights."""
    control = VllmClient(client, server.url, servers.key, config.inference)
    while True:
        try:
            if servers.adapter and not server.model:
                await control.load(ADAPTER, adapter=str(servers.adapter))
                server.model = ADAPTER
            server.model = server.model or servers.model or await _only_model(control, config)
        except ServerError as error:
            server.trouble = str(error)
            await anyio.sleep(_RETRY_S)
            continue
        server.version, server.complaint = version, None
        fleet.announce()
        await server.wakeup.until(lambda: server.complaint)
        await _until_it_answers(control)


async def _only_model(control: VllmClient, config: Config) -> str:
    names = [model.id for model in await control.models() if model.parent is None]
    if len(names) != 1 and config.model.name not in names:
        raise ConfigError(f"{control.url} lists {len(names)} models. Name one with --served-model.")
    return names[0] if len(names) == 1 else config.model.name


async def _until_it_answers(control: VllmClient) -> None:
    """Until it answers again. The fleet's deadline for an outage ends this wait."""
    while True:
        await anyio.sleep(_RETRY_S)
        with suppress(ServerError):
            await control.models()
            return
