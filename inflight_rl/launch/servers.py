"""Servers for a command that trains nothing: someone else's as they are, or one started for the purpose."""

import json
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from contracts.config import Config
from contracts.config.preflight import check_model
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_common.host.network import free_port
from inflight_common.http import Connections
from inflight_common.runtime.doing import doing
from inflight_common.runtime.logs import output_to_terminal, plain
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command
from inflight_common.secrets import remember
from inflight_rl.launch.download import download_model
from orchestrator.scheduling.servers.backend import ADAPTER, ServerError
from orchestrator.scheduling.servers.fleet import Fleet, Server
from orchestrator.scheduling.servers.sync import watch_for_outage
from orchestrator.scheduling.servers.vllm import VllmClient
from orchestrator.scheduling.workers.pool import WorkerPool

_RETRY_S = 0.2
_FIRST_ANSWER_S = 15  # of a server that should be up already


@dataclass(frozen=True)
class Servers:
    urls: Sequence[str]
    key: str
    model: str | None = None  # None: the one that the server lists
    adapter: Path | None = None  # to load first
    is_running: bool = False  # someone else started it


def choose_servers(
    config: Config, version: int | None, urls: Sequence[str], model: str | None
) -> AbstractAsyncContextManager[Servers]:
    """A new server for a version of the run's weights, or with None, running ones: `urls`, or else the config's."""
    if version is None:
        return nullcontext(given_endpoint(config, urls, model))
    if model:
        raise ConfigError("--served-model names a model of a running server. Give that with --url.")
    if version == 0:
        check_model(config.model)
        return own_endpoint(config, None, adapter=False)
    folder = RunFolder(config.output_dir)
    if version not in folder.weights.versions():
        kept = ", ".join(map(str, [0, *folder.weights.versions()]))
        raise ConfigError(f"{folder.path} has no weights of step {version}. Choose from {kept}.")
    return own_endpoint(config, folder.weights.folder(version), folder.weights.manifest(version).adapter)


def given_endpoint(config: Config, urls: Sequence[str], model: str | None) -> Servers:
    """The run folder's key is for the run's own servers, so it is not sent to one named on the command line."""
    key_file = config.output_dir / "key"
    own = not urls and key_file.is_file()
    key = remember(os.environ.get(config.inference.api_key_env) or (key_file.read_text().strip() if own else ""))
    return Servers(urls or config.inference.urls, key, model, is_running=True)


@asynccontextmanager
async def own_endpoint(config: Config, weights: Path | None, adapter: bool) -> AsyncIterator[Servers]:
    """A server on a free port and in a scratch folder, so that a run under way is not disturbed."""
    if adapter or not weights:
        await anyio.to_thread.run_sync(download_model, config.model.name, abandon_on_cancel=True)
    port, key = free_port(), remember(secrets.token_urlsafe(32))
    with tempfile.TemporaryDirectory(prefix="inflight-") as scratch:
        values = config.as_written()
        values["output_dir"] = f"{scratch}/run"
        values["model"]["name"] = str(weights) if weights and not adapter else config.model.name
        values["inference"] = {**values.get("inference", {}), "host": "127.0.0.1", "port": port, "urls": []}
        await anyio.Path(scratch, "config.json").write_text(json.dumps(values))
        async with (
            ManagedProcess(
                python_command("inference", f"{scratch}/config.json"),
                {config.inference.api_key_env: key},
                on_output=lambda text: output_to_terminal(plain(text)),  # through us, or it would garble a progress bar
            ) as process,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_fail_on_exit, process)
            yield Servers([f"http://127.0.0.1:{port}/v1"], key, adapter=weights if adapter else None)
            tasks.cancel_scope.cancel()


async def _fail_on_exit(process: ManagedProcess) -> None:
    raise RunError(f"the inference server {await process.ended()}")


@asynccontextmanager
async def attending(config: Config, endpoint: Servers, version: int, pool: WorkerPool) -> AsyncIterator[Fleet]:
    """Enters once the workers have loaded and a server takes their calls."""
    inference = config.inference
    if endpoint.is_running and "start_timeout_s" not in inference.model_fields_set:
        inference = inference.model_copy(update={"start_timeout_s": _FIRST_ANSWER_S})
    async with pool.running(), Connections() as client, anyio.create_task_group() as background:
        fleet = Fleet(endpoint.urls, version, pool.set_routes)
        for server in fleet.servers.values():
            background.start_soon(_attend, server, endpoint, version, fleet, client, config)
        background.start_soon(watch_for_outage, fleet, inference)
        doing("waiting for the server" if endpoint.is_running else "loading the model")
        await fleet.changed.until(lambda: fleet.routes)
        doing("")
        yield fleet
        background.cancel_scope.cancel()


async def _attend(
    server: Server, endpoint: Servers, version: int, fleet: Fleet, client: Connections, config: Config
) -> None:
    """Keeps a server in the routes for as long as it answers. It is never told to change its weights."""
    control = VllmClient(client, server.url, endpoint.key, config.inference)
    while True:
        try:
            if endpoint.adapter and not server.model:
                await control.load(ADAPTER, adapter=str(endpoint.adapter))
                server.model = ADAPTER
            server.model = server.model or endpoint.model or await _only_model(control, config)
        except ServerError as error:
            server.trouble = str(error)
            await anyio.sleep(_RETRY_S)
            continue
        server.version, server.complaint = version, None
        fleet.announce()
        await server.wakeup.until(lambda: server.complaint)
        await _wait_out(control)


async def _only_model(control: VllmClient, config: Config) -> str:
    names = [model.id for model in await control.models() if model.parent is None]
    if len(names) != 1 and config.model.name not in names:
        raise ConfigError(f"{control.url} lists {len(names)} models. Name one with --served-model.")
    return names[0] if len(names) == 1 else config.model.name


async def _wait_out(control: VllmClient) -> None:
    """Until it answers again. The fleet's deadline for an outage ends this wait."""
    while True:
        await anyio.sleep(_RETRY_S)
        with suppress(ServerError):
            await control.models()
            return
