"""Removes a worker's containers, which belong to their engine and would outlive it.

As `python -m`, it is the janitor: it waits for its worker to end in any way, and then removes all that are left.
"""

import hashlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.reaper import CLEANER_VARIABLE, CLEANERS_GRACE_S
from orchestrator.worker.envs.remote.servers import FrameworkError

ENGINES = {"docker": [], "podman": ["--time=0"]}  # and what makes each remove a container at once
_PREFIX = f"inflight-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6]}-"  # hosts may share an engine
_COMMAND_TIMEOUT_S = 60
_ATTEMPTS = 5
_STRAGGLERS_S = 2.5  # a command that was starting a container as its worker died is killed within this time


def new_name() -> str:
    """A trial's containers and networks begin with its name, which says whose they are."""
    return f"{_PREFIX}{os.getpid()}-{secrets.token_hex(4)}"


async def remove(engine: str | None, name: str) -> None:
    with anyio.CancelScope(shield=True):
        if engine and (left := await anyio.to_thread.run_sync(_sweep, engine, lambda each: each.startswith(name))):
            raise FrameworkError(f"{engine} does not remove {', '.join(left)}")


@asynccontextmanager
async def janitor(engine: str | None, scratch: Path) -> AsyncIterator[None]:
    """It first removes what belongs to workers that are gone, as after a kill of their janitors too."""
    command = [sys.executable, "-P", "-m", __name__, engine or "", str(os.getpid())]
    async with ManagedProcess(command, {CLEANER_VARIABLE: "1"}, grace_s=CLEANERS_GRACE_S, scratch=scratch):
        yield


def _sweep(engine: str, is_due: Callable[[str], bool]) -> list[str]:
    """Returns those that stay."""

    def run(*arguments: str) -> list[str]:
        command = [engine, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_S).stdout.split()

    def due(*listing: str) -> list[str]:
        return [name for name in run(*listing) if name.startswith(_PREFIX) and is_due(name)]

    left: list[str] = []
    for _ in range(_ATTEMPTS):
        if running := due("ps", "--all", "--format={{.Names}}"):
            run("rm", "--force", "--volumes", *ENGINES[engine], *running)
        if networks := due("network", "ls", "--format={{.Name}}"):
            run("network", "rm", *networks)
        if not (left := running + networks):
            break
    return left


def _owner(name: str) -> int:
    return int(name.removeprefix(_PREFIX).partition("-")[0])


def _is_orphaned(name: str) -> bool:
    try:
        os.kill(_owner(name), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _main(engine: str, worker: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if engine:
        _sweep(engine, _is_orphaned)
    signal.sigwait([signal.SIGTERM])
    for pause_s in (0, _STRAGGLERS_S) if engine else ():
        time.sleep(pause_s)
        _sweep(engine, lambda name: _owner(name) == int(worker))


if __name__ == "__main__":
    _main(*sys.argv[1:])
