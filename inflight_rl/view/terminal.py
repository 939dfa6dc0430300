"""Draws the view in a terminal, below whatever the run prints."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.runtime.doing import logging_progress, show
from inflight_common.runtime.logs import plain, whole_lines

INTERVAL_S = 0.5
_MAX_WAITING_LINES = 10_000
_CLOSE_S = 2.0


def can_draw() -> bool:
    if not sys.stdout.isatty() or os.environ.get("TERM", "dumb") in ("dumb", "unknown", ""):
        return False
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()  # a job in the background would draw over the prompt
    return True


@contextmanager
def live_view(config: Config, folder: RunFolder) -> Iterator[None]:
    """In a terminal, what this process and the children started inside the block print goes above the view."""
    if not (config.log.live and can_draw()):
        with logging_progress():
            yield
        return
    sys.stdout.flush()
    terminals = {number: os.dup(number) for number in (1, 2) if os.isatty(number)}
    reader, writer = os.pipe()
    view = _View(config, folder, os.dup(1), reader)
    for number in terminals:
        os.dup2(writer, number)
    os.close(writer)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, terminal in terminals.items():
            os.dup2(terminal, number)
            os.close(terminal)
        view.close()


class _View:
    """Reading and drawing have a thread each, so that a terminal which is paused holds up no process."""

    def __init__(self, config: Config, folder: RunFolder, terminal: int, pipe: int) -> None:
        self._lines: deque[str] = deque(maxlen=_MAX_WAITING_LINES)
        self._closed = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(pipe,), name="view's reader", daemon=True)
        self._drawer = threading.Thread(target=self._draw, args=(config, folder, terminal), name="view", daemon=True)
        self._reader.start()
        self._drawer.start()

    def close(self) -> None:
        self._reader.join(_CLOSE_S)
        self._closed.set()
        self._drawer.join(_CLOSE_S)

    def _read(self, pipe: int) -> None:
        for text in whole_lines(pipe):
            self._lines.extend(plain(text).split("\n"))

    def _take(self) -> list[str]:
        return [self._lines.popleft() for _ in range(len(self._lines))]

    def _draw(self, config: Config, folder: RunFolder, terminal: int) -> None:
        with suppress(OSError), os.fdopen(terminal, "w", encoding=sys.stdout.encoding, errors="replace") as stream:
            try:
                show({"draws_steps": True})  # so the orchestrator prints no line for them
                self._follow(config, folder, stream)
            except Exception as error:  # the run matters more than its view
                show({})
                logger.opt(exception=error).warning("the live view failed, so lines are printed instead")
            while True:
                closed = self._closed.wait(INTERVAL_S)
                stream.writelines(f"{line}\n" for line in self._take())
                stream.flush()
                if closed:
                    return

    def _follow(self, config: Config, folder: RunFolder, stream: IO[str]) -> None:
        from inflight_rl.view.follower import Follower  # here, so that the parts start meanwhile
        from inflight_rl.view.screen import Screen

        follower = Follower(folder, config)
        with Screen(stream) as screen:
            while True:
                closed, above = self._closed.is_set(), [line for line in self._take() if line]
                screen.draw(follower.poll(time.monotonic(), leaving=closed), above)
                if closed:
                    return
                self._closed.wait(INTERVAL_S)
