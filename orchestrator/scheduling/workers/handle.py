"""One worker process, as the orchestrator sees it: started, listened to, and started again if it dies or hangs."""

import math
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, Protocol

import anyio
import msgspec
from loguru import logger

from contracts.config.venv import VenvConfig
from contracts.store.processes import Listing, Processes
from inflight_common.errors import ConfigError, CrashError, RunError
from inflight_common.runtime.logs import output_to
from inflight_common.runtime.managed import Exit, ManagedProcess
from inflight_common.runtime.preloading import Preloader
from inflight_common.runtime.process import python_command
from inflight_common.runtime.restarts import RestartPolicy
from inflight_common.runtime.waiting import Wait
from inflight_common.runtime.watchdog import Watchdog, is_stopped
from orchestrator.protocol import activity, channel
from orchestrator.protocol.fingerprints import what_changed
from orchestrator.protocol.messages import Command, Heartbeat, Load, Loaded, LoadFailed, Notice, Report, SetRoutes
from orchestrator.scheduling.workers import venvs

WORKER_VARIABLES = {"PYTHONUNBUFFERED": "1"}

_LOAD_TIMEOUT_S = 3600  # a loader may download a data set
_EXIT_TIMEOUT_S = 5
_STACK_DUMP_S = 0.2
_RESTARTS_WHILE_LOADING = 2
_LOOK_S = 1.0
_DEADLINE_STEP_S = 0.1  # moving a deadline arms a timer, which is too dear for every report

DeathKind = Literal["crash", "blocked", "blameless"]


@dataclass(frozen=True)
class Death:
    """Why a worker's life ended. It is "blameless" if it held no rollout yet, or if the one to blame is counted."""

    kind: DeathKind
    cause: str
    suspects: set[activity.Owner] = field(default_factory=set)  # whose code was running
    output: str = ""  # the end of its log
    counts: bool = True  # as a restart; not if it left in order, or only held groups until a worker joined


class Worker(Protocol):
    label: str
    open_groups: int
    ready: bool

    def send(self, command: Command) -> None: ...


class Listener(Protocol):
    def on_report(self, worker: Worker, report: Report) -> None: ...

    def on_restart(self, worker: Worker, death: Death) -> None:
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
        self._routes = routes
        self._outbox: channel.Outbox[Command] = channel.Outbox()
        self._policy = RestartPolicy(_RESTARTS_WHILE_LOADING)
        self._notices: set[str] = set()

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    async def run(self, preloader: Preloader | None = None) -> None:
        python = await venvs.interpreter(self._venv, self.label)
        if preloader:  # it has a deadline of its own
            await Wait("the import of verifiers", math.inf, "").until(preloader.settled)
        while True:
            with tempfile.TemporaryFile() as board:
                board.truncate(activity.BOARD_BYTES)
                death = await self._live(python, board, None if self._restarts else preloader)
            logger.warning("{}: restarting its worker, since {}. See {}", self.label, death.cause, self._log)
            self._restarts += 1
            self._outbox = channel.Outbox()
            self.send(self._routes())
            if self.listener:
                self.listener.on_restart(self, death)

    async def _live(self, python: venvs.Interpreter, board: IO[bytes], preloader: Preloader | None) -> Death:
        """One life of the process."""
        ours, theirs = socket.socketpair()
        stream = await channel.connect(ours)
        with theirs:
            shared = [theirs.fileno(), board.fileno()]
            process = ManagedProcess(
                python_command("orchestrator.worker", *map(str, shared), python=str(python.path)),
                {**WORKER_VARIABLES, **python.variables},
                input=msgspec.msgpack.encode(self._settings),
                on_output=output_to(self._log, self._settings.json_logs),
                pass_fds=shared,
                popen=preloader.popen if preloader else subprocess.Popen,
            )
        with ExitStack() as listed:
            try:
                pid = await anyio.to_thread.run_sync(lambda: process.pid)
                if self._registry:
                    holding = self._registry.hold_for(pid, "env", self._name, restarts=self._restarts)
                    self._listing = listed.enter_context(holding)
                kind, cause = await self._attend(stream, process)
                ready, self.ready = self.ready, False
                death = Death(kind, cause) if kind == "blameless" else await _examine(kind, cause, process, board)
            finally:
                with anyio.CancelScope(shield=True):
                    await stream.aclose()  # its cue to clean up and exit
                    process.send_signal(signal.SIGCONT)
                    with anyio.move_on_after(_EXIT_TIMEOUT_S if self.loaded else 0):
                        await process.ended()
                    await process.aclose(0)
        return death if ready else self._count_failed_load(death, process.exit)

    async def _attend(self, stream: channel.Stream, process: ManagedProcess) -> tuple[DeathKind, str]:
        """Until the worker is of no more use."""
        watchdog = Watchdog(self._heartbeat_timeout_s, lambda: is_stopped(process.pid))
        patience_s, stuck, froze = self._settings.patience_s, False, False
        silence = anyio.move_on_after(_LOAD_TIMEOUT_S)

        async def watch() -> None:
            """Only a stop is sure. Any other silence may be users' code at work, which has its own deadlines."""
            nonlocal froze
            while not watchdog.stopped:
                await anyio.sleep(_LOOK_S)
                watchdog.look(self._heard)
            froze = True
            silence.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._outbox.pump, stream)
            tasks.start_soon(watch)
            with silence:
                async for report in channel.receive(stream, Report):
                    if stuck := isinstance(report, Heartbeat) and report.stuck:
                        break
                    self._hear(report)
                    deadline = anyio.current_time() + patience_s
                    if self.ready and abs(deadline - silence.deadline) > _DEADLINE_STEP_S:
                        silence.deadline = deadline
            tasks.cancel_scope.cancel()
        if stuck:
            return "blameless", "code that outlived its deadline can't be stopped"
        if not silence.cancelled_caught:
            return "crash", ""
        if froze or is_stopped(process.pid):
            process.end_within(0)
            return "blameless", "it was stopped from outside"
        return "blocked", f"it was blocked for {patience_s if self.ready else _LOAD_TIMEOUT_S:g} s"

    def _hear(self, report: Report) -> None:
        self._heard += 1
        match report:
            case Loaded():
                self.ready = True
                self._policy.progressed()
                self._accept(report)
                if self.listener:
                    self.listener.on_report(self, report)
            case LoadFailed():
                raise ConfigError(f'the environment "{self.label}" did not load: {report.message}')
            case Notice(message) if message not in self._notices:  # a restarted worker repeats them
                self._notices.add(message)
                logger.warning("{}: {}", self.label, message)
            case _ if self.listener:
                self.listener.on_report(self, report)

    def _count_failed_load(self, death: Death, exit: Exit | None) -> Death:
        message = f'the worker of "{self.label}" did not finish loading: {death.cause}. See {self._log}.'
        killed = death.kind == "crash" and exit is not None and exit.code in (-signal.SIGKILL, -signal.SIGTERM)
        own_doing = not killed and death.kind != "blameless"
        if self._policy.failed() is None or (own_doing and (not self.loaded or death.kind == "blocked")):
            raise RunError(message) if own_doing else CrashError(message)
        return Death("blameless", f"{death.cause} while it loaded")

    def _accept(self, loaded: Loaded) -> None:
        if self.loaded and loaded.train_examples != self.loaded.train_examples:
            raise RunError(
                f'"{self.label}" had {self.loaded.train_examples} examples, and now loads {loaded.train_examples}. '
                "An environment must load the same examples every time: give it a seed."
            )
        if self.loaded and (edit := what_changed(self.loaded.fingerprints, loaded.fingerprints)):
            raise CrashError(
                f'{edit} of "{self.label}" changed while the run was going. Started again, the run takes the change in.'
            )
        self.loaded = loaded
        if self._listing:
            self._listing.update(state="running")


async def _examine(kind: DeathKind, cause: str, process: ManagedProcess, board: IO[bytes]) -> Death:
    if kind == "blocked":
        process.send_signal(signal.SIGUSR2)  # it prints where it stands
    with anyio.move_on_after(_STACK_DUMP_S if kind == "blocked" else 1):
        await process.ended()
    suspects = activity.suspects(os.pread(board.fileno(), activity.BOARD_BYTES, 0))
    await process.aclose(0)
    exit = process.exit or Exit(-signal.SIGKILL)
    return Death(kind, cause or f"it {Exit(exit.code)}", suspects, exit.output)
