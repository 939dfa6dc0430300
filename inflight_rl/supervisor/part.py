"""A part of a run, and one start of it."""

import subprocess
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from contracts.store.processes import Process
from inflight_common.errors import ExitCode
from inflight_common.runtime.logs import output_to_terminal
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.preloading import Preloader
from inflight_common.runtime.process import LIFE_VARIABLE, RESTARTS_VARIABLE, python_command
from inflight_common.runtime.vitals import State
from inflight_common.runtime.watchdog import Watchdog, is_stopped


@dataclass(frozen=True)
class Part:
    role: str  # "orchestrator", "trainer", "inference" or "worker"
    arguments: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    host: str | None = None
    launcher: Sequence[str] = ()  # runs a command on that host, passing on its input and output
    preloads: Sequence[str] = ()  # modules that may be imported before its `variables` are set, once for several parts

    @property
    def name(self) -> str:
        name = "the inference server" if self.role == "inference" else f"the {self.role}"
        return f"{name} on {self.host}" if self.host else name

    @property
    def only_serves(self) -> bool:
        """It has no work of its own to finish."""
        return self.role in ("inference", "worker")

    @property
    def command(self) -> list[str]:
        if self.role == "worker":
            return python_command("inflight_rl", "worker", *self.arguments)
        return python_command(self.role, *self.arguments)


class Child(ManagedProcess):
    def __init__(self, part: Part, restarts: int, heartbeat_timeout_s: float, preloader: Preloader | None) -> None:
        self.part, self.life = part, uuid.uuid4().hex[:12]
        variables = {**part.variables, LIFE_VARIABLE: self.life, RESTARTS_VARIABLE: str(restarts)}
        popen = preloader.popen if preloader else subprocess.Popen
        super().__init__(
            part.command, variables, launcher=part.launcher, on_output=output_to_terminal, popen=popen, stdout=None
        )
        self.watchdog = Watchdog(heartbeat_timeout_s, lambda: is_stopped(self.reaper.pid, descendants=True))
        self._listed: Process | None = None

    @property
    def finished(self) -> bool:
        return self.exit is not None and self.exit.code == ExitCode.FINISHED

    @property
    def state(self) -> State:
        if self.finished:
            return "finished"
        if self._listed is None:
            return "running" if self.part.role == "worker" else "starting"
        return "silent" if self.watchdog.doubtful else self._listed.state

    def look(self, listed: Sequence[Process]) -> None:
        if self.part.role == "worker":  # its heartbeat goes to the orchestrator
            return
        own = (each for each in listed if each.life == self.life and each.role == self.part.role)
        self._listed = next(own, self._listed)
        self.watchdog.look(self._listed and self._listed.beat)
