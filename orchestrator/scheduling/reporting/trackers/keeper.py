"""Keeps each tracker's process alive beside a run."""

import json
import shlex
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import Process
from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.extras import require
from inflight_common.runtime.logs import output_to
from inflight_common.runtime.process import child_environment, python_command, signal_group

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

    async def keep(name: str) -> None:
        retry_s = _FIRST_RETRY_S
        while trouble := await _live(name, config, folder, finished):
            level = "WARNING" if retry_s == _FIRST_RETRY_S else "DEBUG"
            logger.log(level, "the tracker {} failed, and will catch up once it works again: {}", name, trouble)
            if finished.is_set():
                if retry_s > _FIRST_RETRY_S:
                    return
            else:
                with anyio.move_on_after(retry_s):
                    await finished.wait()
            retry_s = min(2 * retry_s, _LAST_RETRY_S)
        behind.remove(name)

    async with anyio.create_task_group() as tasks:
        for name in config.trackers.enabled:
            tasks.start_soon(keep, name)
        yield
        finished.set()
        tasks.cancel_scope.deadline = anyio.current_time() + config.trackers.finish_timeout_s
    path = shlex.quote(str(folder.path))
    for name in sorted(behind):
        logger.warning("the tracker {} is behind. To send the rest: rl track {}", name, path)


async def catch_up(config: Config, folder: RunFolder) -> None:
    finished = anyio.Event()
    finished.set()
    troubles = {name: await _live(name, config, folder, finished) for name in config.trackers.enabled}
    if failed := [f"the tracker {name} failed: {trouble}" for name, trouble in troubles.items() if trouble]:
        raise RunError("; ".join(failed))


async def _live(name: str, config: Config, folder: RunFolder, finished: anyio.Event) -> str | None:
    """One life of the process. Returns what went wrong, or None if it has sent everything."""
    try:
        with output_to(folder.logs / f"tracker-{name}.log", config.log.json_lines) as output:
            process = await anyio.open_process(
                python_command("orchestrator.scheduling.reporting.trackers", name, str(folder.path)),
                stdout=subprocess.PIPE,
                stderr=output.writer,
                env=child_environment(),
                start_new_session=True,
            )
    except OSError as error:
        return f"it could not start: {error}"
    try:
        if not await _attend(process, config, finished):
            return f"it hung for {config.trackers.timeout_s:g} s"
    finally:
        with anyio.CancelScope(shield=True):
            await _end(process)
    if process.returncode == 0:
        return None
    words = (await anyio.to_thread.run_sync(output.last_words)).strip()
    return words.rpartition("\n")[2].partition(": error: ")[2] or f"it ended with code {process.returncode}"


async def _attend(process: Process, config: Config, finished: anyio.Event) -> bool:
    """Until it exits, or until it has shown no sign of life for too long, which gives False."""
    assert process.stdout

    timeout_s = config.trackers.timeout_s

    async def instruct() -> None:
        assert process.stdin
        with suppress(anyio.BrokenResourceError, OSError):
            await process.stdin.send(json.dumps(config.as_written()).encode() + b"\n")
            await finished.wait()
            await process.stdin.aclose()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(instruct)
        with anyio.move_on_after(timeout_s + _START_S) as silence:
            async for _ in process.stdout:
                silence.deadline = anyio.current_time() + timeout_s
            await process.wait()
        tasks.cancel_scope.cancel()
    return not silence.cancelled_caught


async def _end(process: Process) -> None:
    if process.returncode is None:
        with anyio.move_on_after(_STOP_S), suppress(ProcessLookupError):
            process.terminate()
            await process.wait()
    signal_group(process.pid, signal.SIGKILL)
    await process.aclose()
