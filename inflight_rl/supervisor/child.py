"""One running part, as the supervisor sees it."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from contracts.errors import ExitCode
from contracts.process import python_command
from contracts.text import printable

_TAIL_LINES = 200
_MAX_LINE_BYTES = 65536
_DRAIN_S = 10.0
_CAUSE_CHARACTERS = 1000
# What `run_main` prints for a failure that it knows, and the last line of a traceback.
_OUR_ERROR = re.compile(r"\d\d:\d\d:\d\d [^:]+: error: (.+)")
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception): .+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # loguru colours even a pipe in some IDEs and CI systems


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
    def __init__(self, part: Part) -> None:
        self.part = part
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._keeper = subprocess.Popen(
            [*part.launcher, *python_command("inflight_rl.supervisor.keeper", *part.command)],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **part.variables},
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which ends the parts in order
        )
        self._relay = threading.Thread(target=self._relay_errors, name=f"relay of {part.name}", daemon=True)
        self._relay.start()

    @property
    def code(self) -> int | None:
        """The exit code, once the part and all its descendants have ended."""
        code = self._keeper.poll()
        return code if code is None or code >= 0 else 128 - code

    def end_within(self, seconds: float) -> None:
        assert self._keeper.stdin
        with suppress(BrokenPipeError):
            os.write(self._keeper.stdin.fileno(), f"{seconds}\n".encode())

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

    def _cause(self) -> str | None:
        self._relay.join(_DRAIN_S)
        lines = [_COLOUR.sub("", line.decode(errors="replace")).strip() for line in list(self._tail)]
        for pattern in (_OUR_ERROR, _EXCEPTION):
            if found := [match[1] for line in lines if (match := pattern.fullmatch(line))]:
                return printable(found[-1][:_CAUSE_CHARACTERS])
        return printable(next((line for line in reversed(lines) if line), "")[:_CAUSE_CHARACTERS])

    def _relay_errors(self) -> None:
        assert self._keeper.stderr
        line = b""
        with self._keeper.stderr as stream:
            while chunk := os.read(stream.fileno(), _MAX_LINE_BYTES):
                *whole, line = (line[-_MAX_LINE_BYTES:] + chunk).split(b"\n")
                self._tail.extend(whole)
                with suppress(OSError):  # with the terminal gone, the pipe must still be emptied
                    while chunk:
                        chunk = chunk[os.write(sys.stderr.fileno(), chunk) :]
        self._tail.append(line)
