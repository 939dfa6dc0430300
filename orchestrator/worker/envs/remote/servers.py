"""HTTP servers that an adapter depends on: its own, or someone else's."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio
import httpx

from inflight_common.errors import ConfigError
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.waiting import Wait

_START_TIMEOUT_S = 600
ATTACH_TIMEOUT_S = 30  # a server that someone else runs should be up already
_SEE_LOG = "Its output is in the environment's log, under logs/ in the run folder."


class FrameworkError(Exception):
    """A framework reported that an episode failed, or gave no reward for it."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code  # of a server that did not take the request, by which an outage is known


async def await_server(url: str) -> None:
    wait = Wait(f"the server at {url}", ATTACH_TIMEOUT_S, "Start it, or correct its address in args.")
    while not await _answers(url):
        wait.check()
        await anyio.sleep(0.2)


class LocalServers:
    """Servers that live and die with this worker.

    If one dies, the worker ends too and is started again. Bringing back the server alone would lose its sessions
    under running episodes, which would then be scored on the wrong state.
    """

    def __init__(self) -> None:
        self._processes: list[tuple[str, str, ManagedProcess]] = []
        self._closing = False

    def spawn(self, name: str, url: str, argv: Sequence[str], folder: Path, variables: Mapping[str, str]) -> None:
        self._processes.append((name, url, ManagedProcess(argv, variables, grace_s=0, cwd=folder)))

    async def await_all(self) -> None:
        for name, url, process in self._processes:
            wait = Wait(f"the server {name} to listen", _START_TIMEOUT_S, _SEE_LOG)
            while not await _answers(url):
                if process.exit:
                    raise ConfigError(f"the server {name} {process.wait()}. {_SEE_LOG}")
                wait.check()
                await anyio.sleep(0.1)
        for name, _, process in self._processes:
            threading.Thread(target=self._watch, args=(name, process), name="server-watch", daemon=True).start()

    def _watch(self, name: str, process: ManagedProcess) -> None:
        exit = process.wait()
        if not self._closing:
            print(f"The server {name} {exit}.", file=sys.stderr, flush=True)
            os._exit(1)

    def close(self) -> None:
        self._closing = True
        for _, _, process in self._processes:
            process.close()


async def _answers(url: str) -> bool:
    address = httpx.URL(url)
    try:
        with anyio.fail_after(5):
            async with await anyio.connect_tcp(
                address.host, address.port or (443 if address.scheme == "https" else 80)
            ):
                return True
    except OSError:
        return False
