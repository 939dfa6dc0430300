"""One worker process, as the orchestrator sees it: started, listened to, and started again if it dies or hangs."""

import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

import anyio
import msgspec
from anyio.abc import Process, UNIXSocketStream
from loguru import logger

from contracts.errors import ConfigError, RunError
from contracts.process import child_environment, python_command
from contracts.store.processes import Processes
from orchestrator.workers import channel
from orchestrator.workers.messages import Command, Heartbeat, Load, Loaded, LoadFailed, Notice, Report, SetRoutes

_LOAD_TIMEOUT_S = 3600  # a loader may download a data set
_SILENCE_GRACE_S = 5
_EXIT_TIMEOUT_S = 5


class Listener(Protocol):
    def on_report(self, report: Report) -> None: ...

    def on_restart(self, worker: "Worker", cause: str | None) -> None:
        """All that the worker held is gone. `cause` is None if the rollouts to blame have been reported already."""


class Worker:
    def __init__(
        self,
        label: str,
        name: str,
        settings: Load,
        log: Path,
        registry: Processes | None,
        routes: Callable[[], SetRoutes],
    ) -> None:
        self.label = label
        self.loaded: Loaded | None = None
        self.listener: Listener | None = None
        self.open_groups = 0
        self._name = name
        self._settings = settings
        self._log = log
        self._registry = registry
        self._routes = routes
        self._outbox: channel.Outbox[Command] = channel.Outbox()

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    async def run(self, on_loaded: Callable[[], None]) -> None:
        while True:
            cause = await self._live(on_loaded)
            logger.warning("{}: restarting its worker, since {}", self.label, cause or "code outlived its deadline")
            self._outbox = channel.Outbox()
            self.send(self._routes())
            if self.listener:
                self.listener.on_restart(self, cause)

    async def _live(self, on_loaded: Callable[[], None]) -> str | None:
        """One life of the process. Returns why it ended."""
        ours, theirs = socket.socketpair()
        stream = await UNIXSocketStream.from_socket(ours)
        with theirs, self._log.open("ab") as log:
            process = await anyio.open_process(
                python_command("orchestrator.workers", str(theirs.fileno())),
                stdout=log,
                stderr=subprocess.STDOUT,
                env=child_environment(PYTHONUNBUFFERED="1", PYTHONFAULTHANDLER="1"),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            with ExitStack() as listed:
                if self._registry:
                    listed.enter_context(self._registry.hold("env", self._name, process.pid))
                assert process.stdin is not None
                with suppress(anyio.BrokenResourceError):
                    await process.stdin.send(msgspec.msgpack.encode(self._settings))
                    await process.stdin.aclose()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._outbox.pump, stream)
                    tasks.start_soon(_end_group_on_exit, process)
                    cause = await self._listen(stream, process, on_loaded)
                    tasks.cancel_scope.cancel()
                return cause
        finally:
            with anyio.CancelScope(shield=True):
                await stream.aclose()  # its cue to clean up and exit
                with anyio.move_on_after(_EXIT_TIMEOUT_S if self.loaded else 0):
                    await process.wait()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()

    async def _listen(self, stream: UNIXSocketStream, process: Process, on_loaded: Callable[[], None]) -> str | None:
        # A loop that is blocked for this long has let every rollout or scoring on it miss its deadline.
        patience_s = min(self._settings.rollout_timeout_s, self._settings.scoring_timeout_s) + _SILENCE_GRACE_S
        ready = False
        with anyio.move_on_after(_LOAD_TIMEOUT_S) as silence:
            async for report in channel.receive(stream, Report):
                match report:
                    case Heartbeat(stuck=True):
                        return None
                    case Heartbeat():
                        silence.deadline = anyio.current_time() + patience_s
                    case Loaded():
                        ready, silence.deadline = True, anyio.current_time() + patience_s
                        self._accept(report)
                        on_loaded()
                    case LoadFailed():
                        raise ConfigError(f'the environment "{self.label}" did not load: {report.message}')
                    case Notice():
                        logger.warning("{}: {}", self.label, report.message)
                    case _ if self.listener:
                        self.listener.on_report(report)
        with anyio.move_on_after(0 if silence.cancelled_caught else 1):
            await process.wait()
        ended = "it stopped answering" if silence.cancelled_caught else f"it died ({_how(process.returncode)})"
        if not ready:
            raise RunError(f'the worker of "{self.label}" did not finish loading: {ended}. See {self._log}.')
        return f"{ended}; see {self._log}"

    def _accept(self, loaded: Loaded) -> None:
        if self.loaded and loaded.train_examples != self.loaded.train_examples:
            raise RunError(
                f'"{self.label}" had {self.loaded.train_examples} examples, and now loads {loaded.train_examples}. '
                "An environment must load the same examples every time: give it a seed."
            )
        self.loaded = loaded


async def _end_group_on_exit(process: Process) -> None:
    """A child that the worker forked would keep the socket open after the worker's death."""
    await process.wait()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _how(code: int | None) -> str:
    return f"signal {-code}" if code is not None and code < 0 else f"exit code {code}"
