"""The one way to run a child process: it ends with all its descendants when its owner says so, or dies in any way."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import anyio

from inflight_common.errors import ExitCode
from inflight_common.runtime import reaper
from inflight_common.runtime.logs import whole_lines
from inflight_common.secrets import redact

KILL_PATIENCE_S = 30.0  # freeing a GPU's memory can take seconds
_START_S = 60.0
_DRAIN_S = 2.0
_OUTPUT_CHARACTERS = 4000
_REPORT = re.compile(rb"(?P<what>(?:un)?started|ended|failure) (?P<value>-?[0-9a-f]*)$")


@dataclass(frozen=True)
class Exit:
    code: int  # minus the signal, if one killed it
    failure: str = ""  # the error that a process of ours reported
    output: str = ""  # the end of what went to `on_output`

    @property
    def crashed(self) -> bool:
        """It gave no verdict on its work, so another start may do better."""
        return self.code < 0 or self.code > 128 or self.code == ExitCode.CRASHED

    def __str__(self) -> str:
        """Follows the process's name."""
        if self.code == ExitCode.INTERRUPTED:
            return "was stopped by a signal from outside"
        if self.code < 0:
            name = next((each.name for each in signal.Signals if each == -self.code), f"signal {-self.code}")
            return f"was killed by {name}{' (by hand, or for lack of memory)' * (name == 'SIGKILL')}"
        last_line = self.output.strip().rpartition("\n")[2]
        if self.failure:
            return f"failed: {self.failure}"
        return f"ended with exit code {self.code}: {last_line}".rstrip(": ")


class Reaper(Protocol):
    """As much of a `Popen` as is needed."""

    pid: int
    stdin: IO[bytes] | None
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def send_signal(self, number: int, /) -> None: ...

    def wait(self) -> int: ...


class ManagedProcess(AbstractContextManager["ManagedProcess"], AbstractAsyncContextManager["ManagedProcess"]):
    """Leaving its `with` block ends it: SIGTERM, and SIGKILL after `grace_s`. So does this process's death.

    `on_output` gets whole lines, with secrets hidden, of its standard error and, unless `stdout` is given, its output.
    `launcher` runs a command on another host. `scratch` is deleted after it. `popen` may be a `Preloader`'s. The other
    options are `Popen`'s.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str] = {},
        *,
        grace_s: float = 5.0,
        input: bytes | None = None,
        on_output: Callable[[str], object] | None = None,
        launcher: Sequence[str] = (),
        scratch: Path | None = None,
        pass_fds: Sequence[int] = (),
        popen: Callable[..., Reaper] = subprocess.Popen,
        **options: Any,
    ) -> None:
        self._grace_s, self._is_local, self._output = grace_s, not launcher, ""
        self._pid, self._exit = Future[int](), Future[Exit]()
        self._exit.set_running_or_notify_cancel()  # so that no cancelled waiter cancels it
        self._channel, theirs = socket.socketpair()
        _channels.add(self._channel)
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        options = {"env": {**os.environ, **variables}, "stdin": stdin, **options}
        if launcher:
            options |= {"stdin": theirs, "stdout": theirs}
        settings = [str(0 if launcher else theirs.fileno()), str(grace_s), str(scratch or "")]
        # It gets the reading end too, or it could not print as it cleans up after our death.
        pipe = os.pipe() if on_output else ()
        options = {"stdout": pipe[1], "stderr": pipe[1], **options} if pipe else options
        try:
            self.reaper = popen(
                [*launcher, sys.executable, "-I", "-S", reaper.__file__, *settings, *command],
                pass_fds=[*([] if launcher else [theirs.fileno()]), *pipe[:1], *pass_fds],
                start_new_session=True,  # Ctrl-C reaches the owner alone, which ends its children in order
                **options,
            )
        finally:
            theirs.close()
            if pipe:
                os.close(pipe[1])
            self._copying = _in_thread(self._copy, pipe[0], on_output) if pipe else None
        self.stdin, self.stdout, self.stderr = self.reaper.stdin, self.reaper.stdout, self.reaper.stderr
        if input is not None:
            _in_thread(self._feed, input)
        _in_thread(self._listen, command[0])

    @property
    def pid(self) -> int:
        """Waits for it to start, and raises `OSError` if it can't."""
        return self._pid.result(_START_S)

    @property
    def exit(self) -> Exit | None:
        """None until it has ended, and all its descendants too."""
        return self._exit.result() if self._exit.done() else None

    def wait(self, timeout_s: float | None = None) -> Exit:
        """Raises `TimeoutError`, or `OSError` if it could not start."""
        exit = self._exit.result(timeout_s)
        self._pid.result()
        return exit

    async def ended(self) -> Exit:
        await asyncio.wrap_future(self._exit)
        return self.wait()

    def send_signal(self, number: int) -> None:
        with suppress(OSError):
            if self._is_local and not self.exit:
                os.kill(self.pid, number)

    def end_within(self, seconds: float) -> None:
        """Returns at once. A later call replaces the deadline, unless that was 0."""
        with suppress(OSError):
            self._channel.send(f"{seconds}\n".encode(), socket.MSG_DONTWAIT)
        self.reaper.send_signal(signal.SIGCONT)

    def close(self, grace_s: float | None = None) -> None:
        """One that hangs in the kernel is left behind."""
        self.end_within(grace_s := self._grace_s if grace_s is None else grace_s)
        try:
            wait([self._exit], grace_s + KILL_PATIENCE_S)
        finally:
            self.end_within(0)

    async def aclose(self, grace_s: float | None = None) -> None:
        self.end_within(grace_s := self._grace_s if grace_s is None else grace_s)
        with anyio.move_on_after(grace_s + KILL_PATIENCE_S, shield=True):
            await asyncio.wrap_future(self._exit)

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _feed(self, data: bytes) -> None:
        assert self.stdin
        with suppress(BrokenPipeError), self.stdin:
            self.stdin.write(data)

    def _copy(self, pipe: int, on_output: Callable[[str], object]) -> None:
        for text in map(redact, whole_lines(pipe)):
            self._output = f"{self._output}{text}\n"[-_OUTPUT_CHARACTERS:]
            with suppress(OSError):  # with the terminal gone, the pipe must still be emptied
                on_output(text)

    def _listen(self, program: str) -> None:
        said: dict[bytes, bytes] = {}
        with suppress(ConnectionError), self._channel, self._channel.makefile("rb") as lines:
            for report in filter(None, map(_REPORT.search, lines)):
                said[report["what"]] = value = report["value"]
                if report["what"] == b"unstarted":
                    self._pid.set_exception(OSError(int(value), os.strerror(int(value)), program))
                elif not self._pid.done():
                    self._pid.set_result(int(value))
        code = int(said.get(b"ended", self.reaper.wait()))
        if not self._pid.done():
            self._pid.set_result(self.reaper.pid)
        elif b"ended" not in said and self._is_local and b"started" in said:  # somebody killed the reaper
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(int(said[b"started"]), signal.SIGKILL)
        if self._copying:
            self._copying.join(_DRAIN_S)
        failure = b""
        with suppress(ValueError):
            failure = bytes.fromhex(said.get(b"failure", b"").decode())
        self._exit.set_result(Exit(code, failure.decode(errors="replace"), self._output))


def _in_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="managed process", daemon=True)
    thread.start()
    return thread


def _close_channels() -> None:
    for channel in _channels:
        with suppress(OSError):
            os.close(channel.detach())


_channels = weakref.WeakSet[socket.socket]()
os.register_at_fork(after_in_child=_close_channels)  # a fork that held one open would hide our death
