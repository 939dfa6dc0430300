"""One worker process, as the orchestrator sees it: started, listened to, and started again if it dies or hangs."""

import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, Protocol

import anyio
import msgspec
from anyio.abc import Process
from loguru import logger

from contracts.config.venv import VenvConfig
from contracts.store.processes import Listing, Processes
from inflight_common.errors import ConfigError, CrashError, RunError
from inflight_common.runtime.logs import output_to
from inflight_common.runtime.process import child_environment, python_command, signal_group
from inflight_common.runtime.pulse import Pulse, is_stopped
from orchestrator.protocol import activity, channel
from orchestrator.protocol.fingerprints import edit_between
from orchestrator.protocol.messages import Command, Heartbeat, Load, Loaded, LoadFailed, Notice, Report, SetRoutes
from orchestrator.scheduling.workers import venvs

_LOAD_TIMEOUT_S = 3600  # a loader may download a data set
_EXIT_TIMEOUT_S = 5
_STACK_DUMP_S = 0.2
_FAILED_RESTARTS = 3
_LOOK_S = 0.5
_DEADLINE_STEP_S = 0.1  # moving a deadline arms a timer, which is too dear for every report


@dataclass(frozen=True)
class Death:
    """Why a worker's life ended. It is "blameless" if it held no rollout yet, or if the one to blame is counted."""

    kind: Literal["crash", "blocked", "blameless"]
    cause: str
    suspects: set[activity.Owner] = field(default_factory=set)  # whose code was running
    last_words: str = ""  # the end of its log


class Listener(Protocol):
    def on_report(self, report: Report) -> None: ...

    def on_restart(self, worker: "WorkerHandle", death: Death) -> None:
        """All that the worker held is gone."""


class WorkerHandle:
    def __init__(
        self,
        name: str,
        settings: Load,
        venv: VenvConfig | None,
        registry: Processes | None,
        routes: Callable[[], SetRoutes],
        heartbeat_timeout_s: float,
    ) -> None:
        self.label = settings.label
        self.loaded: Loaded | None = None
        self.listener: Listener | None = None
        self.open_groups = 0
        self.ready = False  # its present process has loaded
        self._name = name
        self._venv = venv
        self._log = Path(settings.logs, f"{name}.log")
        self._settings = msgspec.structs.replace(settings, log=str(self._log))
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._registry = registry
        self._listing: Listing | None = None
        self._restarts = 0
        self._heard = 0  # reports
        self._froze = False
        self._routes = routes
        self._outbox: channel.Outbox[Command] = channel.Outbox()
        self._failed_starts = 0  # in a row
        self._notices: set[str] = set()

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    async def run(self) -> None:
        python = await venvs.interpreter(self._venv, self.label)
        while True:
            with tempfile.TemporaryFile() as board:
                board.truncate(activity.BOARD_BYTES)
                death = await self._live(python, board)
            logger.warning("{}: restarting its worker, since {}. See {}", self.label, death.cause, self._log)
            self._restarts += 1
            self._outbox = channel.Outbox()
            self.send(self._routes())
            if self.listener:
                self.listener.on_restart(self, death)

    async def _live(self, python: venvs.Interpreter, board: IO[bytes]) -> Death:
        """One life of the process."""
        ours, theirs = socket.socketpair()
        stream = await channel.connect(ours)
        with theirs, output_to(self._log, self._settings.json_logs) as output:
            shared = [theirs.fileno(), board.fileno()]
            process = await anyio.open_process(
                python_command("orchestrator.worker", *map(str, shared), python=str(python.path)),
                stdout=output.writer,
                stderr=subprocess.STDOUT,
                env=child_environment(PYTHONUNBUFFERED="1", **python.variables),
                pass_fds=[*shared, output.reader],
                start_new_session=True,
            )
        exit_timeout_s = _EXIT_TIMEOUT_S
        try:
            with ExitStack() as listed:
                if self._registry:
                    holding = self._registry.hold_for(process.pid, "env", self._name, restarts=self._restarts)
                    self._listing = listed.enter_context(holding)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._send_settings, process)
                    tasks.start_soon(self._outbox.pump, stream)
                    tasks.start_soon(self._watch, process)
                    death = await self._listen(stream, process)
                    tasks.cancel_scope.cancel()
            if death.kind == "blameless":
                return death
            exit_timeout_s = 0
            suspects = activity.suspects(os.pread(board.fileno(), activity.BOARD_BYTES, 0))
            signal_group(process.pid, signal.SIGKILL)
            return Death(death.kind, death.cause, suspects, await anyio.to_thread.run_sync(output.last_words))
        finally:
            with anyio.CancelScope(shield=True):
                await stream.aclose()  # its cue to clean up and exit
                signal_group(process.pid, signal.SIGCONT)
                with anyio.move_on_after(exit_timeout_s if self.loaded else 0):
                    await process.wait()
                signal_group(process.pid, signal.SIGKILL)
                with anyio.move_on_after(_EXIT_TIMEOUT_S):  # one that hangs in the kernel is left behind
                    await process.wait()

    async def _send_settings(self, process: Process) -> None:
        assert process.stdin is not None
        with suppress(anyio.BrokenResourceError):
            await process.stdin.send(msgspec.msgpack.encode(self._settings))
            await process.stdin.aclose()

    async def _watch(self, process: Process) -> None:
        """Ends a worker that is stopped. Any other silence may be users' code at work, which has its own deadlines."""
        pulse, self._froze = Pulse(self._heartbeat_timeout_s, lambda: is_stopped(process.pid)), False
        while process.returncode is None and not pulse.stopped:
            with anyio.move_on_after(_LOOK_S):
                await process.wait()
            pulse.look(self._heard)
        self._froze = process.returncode is None
        # A child that the worker forked would keep the socket open after the worker's death.
        signal_group(process.pid, signal.SIGKILL)

    async def _listen(self, stream: channel.Stream, process: Process) -> Death:
        patience_s = self._settings.patience_s
        with anyio.move_on_after(_LOAD_TIMEOUT_S) as silence:
            async for report in channel.receive(stream, Report):
                self._heard += 1
                match report:
                    case Heartbeat(stuck=True):
                        self.ready = False
                        return Death("blameless", "code that outlived its deadline can't be stopped")
                    case Loaded():
                        self.ready, self._failed_starts = True, 0
                        self._accept(report)
                    case LoadFailed():
                        raise ConfigError(f'the environment "{self.label}" did not load: {report.message}')
                    case Notice(message) if message not in self._notices:  # a restarted worker repeats them
                        self._notices.add(message)
                        logger.warning("{}: {}", self.label, message)
                    case _ if self.listener:
                        self.listener.on_report(report)
                deadline = anyio.current_time() + patience_s
                if self.ready and abs(deadline - silence.deadline) > _DEADLINE_STEP_S:
                    silence.deadline = deadline
        ready, self.ready = self.ready, False
        if self._froze or (silence.cancelled_caught and is_stopped(process.pid)):
            signal_group(process.pid, signal.SIGKILL)
            death = Death("blameless", "it was stopped from outside")
        elif silence.cancelled_caught:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGUSR2)
            await anyio.sleep(_STACK_DUMP_S)
            death = Death("blocked", f"it was blocked for {patience_s if ready else _LOAD_TIMEOUT_S:g} s")
        else:
            with anyio.move_on_after(1):
                await process.wait()
            death = Death("crash", f"it died ({_how(process.returncode)})")
        if ready:
            return death
        self._failed_starts += 1
        message = f'the worker of "{self.label}" did not finish loading: {death.cause}. See {self._log}.'
        if process.returncode in (-signal.SIGKILL, -signal.SIGTERM) or death.kind == "blameless":  # not its own doing
            if self._failed_starts >= _FAILED_RESTARTS:
                raise CrashError(message)
        elif not self.loaded or self._failed_starts >= _FAILED_RESTARTS or death.kind == "blocked":
            raise RunError(message)
        return Death("blameless", f"{death.cause} while it loaded")

    def _accept(self, loaded: Loaded) -> None:
        if self.loaded and loaded.train_examples != self.loaded.train_examples:
            raise RunError(
                f'"{self.label}" had {self.loaded.train_examples} examples, and now loads {loaded.train_examples}. '
                "An environment must load the same examples every time: give it a seed."
            )
        if self.loaded and (edit := edit_between(self.loaded.fingerprints, loaded.fingerprints)):
            raise CrashError(
                f'{edit} of "{self.label}" changed while the run was going. Started again, the run takes the change in.'
            )
        self.loaded = loaded
        if self._listing:
            self._listing.update(state="running")


def _how(code: int | None) -> str:
    return f"signal {-code}" if code is not None and code < 0 else f"exit code {code}"
