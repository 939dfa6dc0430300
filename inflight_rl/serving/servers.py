"""Someone else's servers as they are, or one that is started for the purpose."""

import json
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import anyio

from contracts.config import Config
from contracts.config.model import check_model
from contracts.store.folder import RunFolder
from inference.staging import stage
from inflight_common.errors import ConfigError, RunError
from inflight_common.host.network import free_port
from inflight_common.runtime.logs import output_to_terminal, plain
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command
from inflight_common.runtime.scratch import scratch_folder
from inflight_common.secrets import remember
from inflight_rl.launch.download import download_model


@dataclass(frozen=True)
class ChosenServers:
    urls: Sequence[str]
    key: str
    model: str | None = None  # None: the one that the server lists
    adapter: Path | None = None  # to load first
    is_running: bool = False  # someone else started it


def choose_servers(
    config: Config, version: int | None, urls: Sequence[str], model: str | None
) -> AbstractAsyncContextManager[ChosenServers]:
    """A new server for a version of the run's weights, or with None, running ones: `urls`, or else the config's."""
    if version is None:
        return nullcontext(_running_servers(config, urls, model))
    if model:
        raise ConfigError("--served-model names a model of a running server. Give that with --url.")
    if version == 0:
        check_model(config.model)
        return _own_server(config, None, adapter=False)
    folder = RunFolder(config.output_dir)
    if version not in folder.weights.versions():
        kept = ", ".join(map(str, [0, *folder.weights.versions()]))
        raise ConfigError(f"{folder.path} has no weights of step {version}. Choose from {kept}.")
    if (manifest := folder.weights.manifest(version)).whole:
        return _own_server(config, folder.weights.folder(version), manifest.adapter)
    return _on_rebuilt_weights(config, folder.weights.folder(version))


@asynccontextmanager
async def _on_rebuilt_weights(config: Config, published: Path) -> AsyncIterator[ChosenServers]:
    with scratch_folder() as scratch:
        weights = await anyio.to_thread.run_sync(stage, published, scratch, abandon_on_cancel=True)
        async with _own_server(config, weights, adapter=False) as servers:
            yield servers


def _running_servers(config: Config, urls: Sequence[str], model: str | None) -> ChosenServers:
    """The run folder's key is for the run's own servers, so it is not sent to one named on the command line."""
    key_file = config.output_dir / "key"
    own = not urls and key_file.is_file()
    key = remember(os.environ.get(config.inference.api_key_env) or (key_file.read_text().strip() if own else ""))
    return ChosenServers(urls or config.inference.urls, key, model, is_running=True)


@asynccontextmanager
async def _own_server(config: Config, weights: Path | None, adapter: bool) -> AsyncIterator[ChosenServers]:
    """A server on a free port and in a scratch folder, so that a run under way is not disturbed."""
    if adapter and config.model.random:
        config.model.random.model.write()
    if adapter or not weights:
        await anyio.to_thread.run_sync(download_model, config.model.name, abandon_on_cancel=True)
    port, key = free_port(), remember(secrets.token_urlsafe(32))
    with tempfile.TemporaryDirectory(prefix="inflight-") as scratch:
        values = config.as_written()
        values["output_dir"] = f"{scratch}/run"
        values["model"].pop("random", None)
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
            yield ChosenServers([f"http://127.0.0.1:{port}/v1"], key, adapter=weights if adapter else None)
            tasks.cancel_scope.cancel()


async def _fail_on_exit(process: ManagedProcess) -> None:
    raise RunError(f"the inference server {await process.ended()}")
