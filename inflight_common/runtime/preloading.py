"""Imports slow libraries once for several children, which are then forked from that process. `forking` is its side.

It only ever saves time: whatever goes wrong with it, the children start as new processes, and say so themselves.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any

import psutil
from loguru import logger

from inflight_common.runtime import clock, forking
from inflight_common.runtime.managed import ManagedProcess, Reaper
from inflight_common.runtime.process import python_command
from inflight_common.runtime.watchdog import is_stopped

CAN_FORK = sys.platform == "linux"  # macOS's own libraries don't survive it

_IMPORT_S = 300.0
_FORK_S = 5.0
_GRACE_S = 60.0  # it ends with its children, whose own grace periods are what counts
_ROOM_FOR_COMMAND = " " * 400


class Preloader(ManagedProcess):
    """Once it is `settled`, its `popen` may be given to a `ManagedProcess` that runs a `python_command`.

    The children get its `variables` too, and theirs come too late for the imports. Closing it ends them all.
    """

    def __init__(self, modules: Sequence[str], variables: Mapping[str, str] = {}, **options: Any) -> None:
        self._requests, theirs = socket.socketpair()
        self._variables = dict(os.environ)
        self._deadline = clock.now() + _IMPORT_S
        self._forks: bool | None = None  # None while it imports
        with theirs:
            command = python_command(forking.__name__, str(theirs.fileno()), ",".join(modules), _ROOM_FOR_COMMAND)
            super().__init__(command, variables, grace_s=_GRACE_S, pass_fds=[theirs.fileno()], **options)

    def settled(self) -> bool:
        """Whether it has imported, or been given up on. To be polled."""
        if self._forks is None:
            try:
                said = self._requests.recv(4096, socket.MSG_DONTWAIT).decode(errors="replace") or "it has ended"
            except OSError:
                late = f"importing took over {_IMPORT_S:g} s" if clock.now() > self._deadline else ""
                said = "it was stopped from outside" if self._pid.done() and is_stopped(self.pid) else late
            if said == forking.READY:
                self._forks = True
            elif said:
                self._give_up(said)
                self.end_within(0)
        return self._forks is not None

    def release(self) -> None:
        """No more are forked, so its memory is freed. A restart has to read code anew, since it may have changed."""
        self._forks = False
        self._requests.close()

    def end_within(self, seconds: float) -> None:
        self.release()
        super().end_within(seconds)

    def popen(self, words: Sequence[str], **options: Any) -> Reaper:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                if self._forks:
                    ours.settimeout(_FORK_S)
                    socket.send_fds(self._requests, [b"?"], [theirs.fileno()])
                    theirs.close()
                    return self._hand_over(_Forked(int(ours.recv(32))), ours, words, options)
            except (OSError, ValueError, psutil.Error) as error:
                self._give_up(f"it did not fork: {error!r}")
        return subprocess.Popen(words, **options)

    def _hand_over(self, fork: "_Forked", request: socket.socket, words: Sequence[str], options: Any) -> Reaper:
        descriptors = {number: number for number in options["pass_fds"]}
        with ExitStack() as opened:
            for number, name in enumerate(("stdin", "stdout", "stderr")):
                if (stream := options.get(name)) == subprocess.DEVNULL:
                    opened.callback(os.close, stream := os.open(os.devnull, os.O_RDWR))
                elif stream == subprocess.PIPE:
                    reading, writing = os.pipe()
                    stream, kept, mode = (writing, reading, "rb") if number else (reading, writing, "wb")
                    opened.callback(os.close, stream)
                    setattr(fork, name, os.fdopen(kept, mode))
                descriptors[number] = number if stream is None else stream
            # Only what is the child's own, so that what the libraries have set as they were imported stays.
            variables = {name: value for name, value in options["env"].items() if self._variables.get(name) != value}
            socket.send_fds(request, [b"?"], list(descriptors.values()))
            request.sendall(json.dumps([words, variables, list(descriptors)]).encode())
        return fork

    def _give_up(self, cause: str) -> None:
        logger.debug("each process imports its libraries itself, and not the preloader: {}", cause)
        self.release()


class _Forked:
    """A reaper that is the preloader's child, and not ours."""

    stdin: IO[bytes] | None = None
    stdout: IO[bytes] | None = None
    stderr: IO[bytes] | None = None

    def __init__(self, pid: int) -> None:
        self.pid, self._process = pid, psutil.Process(pid)  # which won't signal another that gets the pid later

    def send_signal(self, number: int) -> None:
        with suppress(psutil.Error):
            self._process.send_signal(number)

    def wait(self) -> int:
        """Asked once its channel has closed. The code counts only if it has reported none, and then it was killed."""
        return -signal.SIGKILL
