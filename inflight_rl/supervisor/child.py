"""One life of a part, as the supervisor sees it."""

import os
import re
import signal
import subprocess
import sys
import threading
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from contracts.store.processes import Process
from inflight_common.errors import ExitCode
from inflight_common.runtime.logs import plain, whole_lines
from inflight_common.runtime.process import LIFE_VARIABLE, RESTARTS_VARIABLE, python_command
from inflight_common.runtime.pulse import Pulse, is_stopped
from inflight_common.runtime.vitals import State
from inflight_common.secrets import redact

KILL_PATIENCE_S = 30.0  # freeing a GPU's memory can take seconds
_TAIL_LINES = 200
_DRAIN_S = 10.0
_CAUSE_CHARACTERS = 1000
# What `run_main` prints for a failure, and a traceback's last line for one before that, as in an import.
_OUR_ERROR = re.compile(r"\d\d:\d\d:\d\d [^:]+: error: (.+)")
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception): .+)")


@dataclass(frozen=True)
class Part:
    role: str  # "orchestrator", "trainer" or "inference"
    arguments: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    host: str | None = None
    launcher: Sequence[str] = ()  # runs a command on that host, passing on its input and output

    @property
    def name(self) -> str:
        name = "the inference server" if self.role == "inference" else f"the {self.role}"
        return f"{name} on {self.host}" if self.host else name

    @property
    def command(self) -> list[str]:
        return python_command(self.role, *self.arguments)


class Child:
    def __init__(self, part: Part, restarts: int, heartbeat_timeout_s: float) -> None:
        self.part = part
        self.life = uuid.uuid4().hex[:12]
        self.pulse = Pulse(heartbeat_timeout_s, lambda: is_stopped(self._keeper.pid, descendants=True))
        self._listed: Process | None = None
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        errors, theirs = os.pipe()
        with os.fdopen(theirs, "wb") as stderr:
            self._keeper = subprocess.Popen(
                [*part.launcher, *python_command("inflight_rl.supervisor.keeper", *part.command)],
                stdin=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, **part.variables, LIFE_VARIABLE: self.life, RESTARTS_VARIABLE: str(restarts)},
                start_new_session=True,  # Ctrl-C reaches the supervisor alone, which ends the parts in order
            )
        self._relay = threading.Thread(target=self._relay_errors, args=[errors], name="relay", daemon=True)
        self._relay.start()

    @property
    def code(self) -> int | None:
        """The exit code, once the part and all its descendants have ended."""
        code = self._keeper.poll()
        return code if code is None or code >= 0 else 128 - code

    @property
    def crashed(self) -> bool:
        """It ended without a verdict on the run, so another life may do better."""
        return self.code is not None and (self.code in (0, ExitCode.CRASHED) or self.code > 128)

    @property
    def state(self) -> State:
        if self.code == ExitCode.FINISHED:
            return "finished"
        if self._listed is None:
            return "starting"
        return "silent" if self.pulse.doubtful else self._listed.state

    def look(self, listed: Sequence[Process]) -> None:
        own = (each for each in listed if each.life == self.life and each.role == self.part.role)
        self._listed = next(own, self._listed)
        self.pulse.look(self._listed and self._listed.beat)

    def end_within(self, seconds: float) -> None:
        assert self._keeper.stdin
        with suppress(BrokenPipeError):
            os.write(self._keeper.stdin.fileno(), f"{seconds}\n".encode())
        self._keeper.send_signal(signal.SIGCONT)

    def close(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.kill()
        self._relay.join(_DRAIN_S)

    def fate(self) -> str:
        """How the part ended, and why if it said so."""
        code = self.code
        assert code is not None
        if code == ExitCode.INTERRUPTED:
            return f"{self.part.name} was stopped by a signal from outside"
        if code - 128 in signal.valid_signals() and code - 128 < 32:
            hint = " (by hand, or for lack of memory)" if code - 128 == signal.SIGKILL else ""
            return f"{self.part.name} was killed by {signal.Signals(code - 128).name}{hint}"
        if code == ExitCode.FINISHED:
            return f"{self.part.name} exited before the run was finished"
        return f"{self.part.name} failed: {self._cause() or f'exit code {code}'}"

    def _cause(self) -> str:
        self._relay.join(_DRAIN_S)
        lines = [plain(line).strip() for line in list(self._tail)]
        for pattern in (_OUR_ERROR, _EXCEPTION):
            if found := [match[1] for line in lines if (match := pattern.fullmatch(line))]:
                return found[-1][:_CAUSE_CHARACTERS]
        return next((line for line in reversed(lines) if line), "")[:_CAUSE_CHARACTERS]

    def _relay_errors(self, pipe: int) -> None:
        for text in map(redact, whole_lines(pipe)):
            self._tail.extend(text.split("\n"))
            data = f"{text}\n".encode()
            with suppress(OSError):  # with the terminal gone, the pipe must still be emptied
                while data:
                    data = data[os.write(sys.stderr.fileno(), data) :]
