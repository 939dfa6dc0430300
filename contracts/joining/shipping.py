"""Sends a member's logs to the run folder as they grow."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio

from contracts.joining.link import Link
from contracts.joining.messages import Logged

_INTERVAL_S = 0.5
_BATCH_BYTES = 2**18
_KEPT_BYTES = 2**26  # of a file that has been sent


class LogShipper:
    def __init__(self, logs: Path) -> None:
        self._logs, self._sent = logs, Counter[Path]()

    async def run(self, link: Link) -> None:
        try:
            while True:
                await anyio.sleep(_INTERVAL_S)
                if link.backlog < _BATCH_BYTES:  # the rollouts go first
                    self._ship(link)
        finally:
            self._ship(link)

    def _ship(self, link: Link) -> None:
        for path in [*self._logs.glob("*.log"), *self._logs.glob("*.jsonl")]:
            with suppress(OSError), path.open("rb") as file:
                file.seek(self._sent[path])
                lines = file.read(_BATCH_BYTES) + file.readline()
                if lines := lines[: lines.rfind(b"\n") + 1]:
                    link.put(Logged(path.name, lines))
                    self._sent[path] += len(lines)
                elif self._sent[path] > _KEPT_BYTES:
                    os.truncate(path, 0)
                    del self._sent[path]
