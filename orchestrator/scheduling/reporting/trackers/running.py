"""Keeps each tracker's process alive beside a run."""

import json
import shlex
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import UNIXSocketStream
from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_common.extras import require
from inflight_common.runtime.logs import output_to
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command
from inflight_common.runtime.restarts import RestartPolicy

_FIRST_RETRY_S = 1.0
_LAST_RETRY_S = 300.0
_START_S = 60.0  # importing a client on a busy machine is no hang
_STOP_S = 2.0


def check_trackers(config: Config) -> None:
    for name in config.trackers.enabled:
        require(name, name)


@asynccontextmanager
async def tracking(config: Config, folder: RunFolder) -> AsyncIterator[None]:
    """If the block ends well, the trackers get `finish_timeout_s` to catch up."""
    behind, finished = set(config.trackers.enabled), anyio.Event()

    async def keep_sending(name: str) -> None:
        policy = RestartPolicy(first_pause_s=_FIRST_RETRY_S, longest_pause_s=_LAST_RETRY_S)
        while trouble := await _send(name, config, folder, finished):
            level = "DEBUG" if policy.in_a_row else "WARNING"
            logger.log(level, "the tracker {} {}. It will catch up once it works again.", name, trouble.rstrip("."))
            if finished.is_set() and policy.in_a_row:
                return
            with anyio.move_on_after(policy.failed()):
                await finished.wait()
        behind.remove(name)

    async with anyio.create_task_group() as tasks:
        for name in config.trackers.enabled:
            tasks.start_soon(keep_sending, name)
        yield
        finished.set()
        tasks.cancel_scope.deadline = anyio.current_time() + config.trackers.finish_timeout_s
    path = shlex.quote(str(folder.path))
    for name in sorted(behind):
        logger.warning("the tracker {} is behind. To send the rest: rl track {}", name, path)


async def catch_up(config: Config, folder: RunFolder) -> None:
    """Sends what a run's trackers lack, after an outage, or to one that the run never had."""
    if not config.trackers.enabled:
        raise ConfigError("this run has no tracker. Add --trackers.tensorboard true, or --trackers.wandb.project NAME.")
    if any(process.role == "tracker" for process in folder.processes.alive()):
        raise ConfigError("this run's trackers are running, and catch up by themselves. Try again once it has ended.")
    check_trackers(config)
    finished = anyio.Event()
    finished.set()
    troubles = {name: await _send(name, config, folder, finished) for name in config.trackers.enabled}
    if failed := [f"the tracker {name} {trouble}" for name, trouble in troubles.items() if trouble]:
        raise RunError("; ".join(failed))


async def _send(name: str, config: Config, folder: RunFolder, finished: anyio.Event) -> str | None:
    """One start of the process. Returns what went wrong, or None if it has sent everything."""
    command = python_command("orchestrator.scheduling.reporting.trackers", name, str(folder.path))
    output = output_to(folder.logs / f"tracker-{name}.log", config.log.json_lines)
    timeout_s = config.trackers.timeout_s

    async def instruct() -> None:
        with suppress(anyio.BrokenResourceError, OSError):
            await stream.send(json.dumps(config.as_written()).encode() + b"\n")
            await finished.wait()
            await stream.send_eof()

    try:
        ours, theirs = socket.socketpair()
        with theirs:
            process = ManagedProcess(command, stdin=theirs, stdout=theirs, on_output=output, grace_s=_STOP_S)
    except OSError as error:
        return f"could not start: {error}"
    async with await UNIXSocketStream.from_socket(ours) as stream, process, anyio.create_task_group() as tasks:
        tasks.start_soon(instruct)
        with anyio.move_on_after(timeout_s + _START_S) as silence:
            with suppress(anyio.BrokenResourceError):
                async for _ in stream:
                    silence.deadline = anyio.current_time() + timeout_s
            exit = await process.ended()
        tasks.cancel_scope.cancel()
    if silence.cancelled_caught:
        return f"hung for {timeout_s:g} s"
    return str(exit) if exit.code else None
