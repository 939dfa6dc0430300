"""Starts the parts, watches them, and ends them all when one fails, when asked to, or when the work is done."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from loguru import logger

from contracts.config import Config
from contracts.errors import ConfigError, ExitCode, RunError
from contracts.store.folder import RunFolder
from contracts.waiting import Wait
from inflight_rl.supervisor.child import Child, Part

_POLL_S = 0.05
_KILL_PATIENCE_S = 30.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supervisor:
    def __init__(self, config: Config, folder: RunFolder, stop_signals: Sequence[int] = STOP_SIGNALS) -> None:
        self._config = config
        self._folder = folder
        self._stop_signals = stop_signals
        self._children: list[Child] = []
        self.signals: list[int] = []  # those received, in order

    def run(self, parts: Sequence[Part]) -> ExitCode:
        """Returns, or raises the first failure, only once no process of the run is left."""
        with _handled(self._stop_signals, self.signals.append):
            try:
                for part in parts:
                    self._children.append(Child(part))
                    logger.debug("started {}", part.name)
                finished = self._watch()
            finally:
                self._stop()
        if finished:
            return ExitCode.FINISHED
        logger.info("stopped at step {}. The same command resumes the run.", self._folder.weights.newest())
        return ExitCode.INTERRUPTED

    def _watch(self) -> bool:
        """True once the orchestrator and the trainer have done their work; False on a signal."""
        last_wait: Wait | None = None
        while not self.signals:
            codes = [(child, child.code) for child in self._children]
            for child, code in codes:
                if code or (code == 0 and child.part.role == "inference"):
                    raise self._failure(child)
            done = [child for child, code in codes if code == 0]
            working = [child for child, code in codes if code is None and child.part.role != "inference"]
            if not working:
                return True
            if done and not last_wait:
                advice = f"Its log is in {self._folder.logs}. For a longer last evaluation, raise stall_timeout_s."
                last_wait = Wait(f"{working[0].part.name} to finish", self._config.stall_timeout_s, advice)
            if last_wait:
                last_wait.check()
            time.sleep(_POLL_S)
        logger.info("stopping, within {:g} s. Another Ctrl-C stops at once.", self._config.cluster.stop_timeout_s)
        return False

    def _failure(self, child: Child) -> RunError:
        kind = ConfigError if child.code == ExitCode.BAD_CONFIG else RunError
        return kind(f"{child.fate().rstrip('.')}. The logs are in {self._folder.logs}.")

    def _stop(self) -> None:
        kill_at = time.monotonic() + self._config.cluster.stop_timeout_s
        servers = [child for child in self._children if child.part.role == "inference"]
        # Servers go last, so that their clients don't take the stop for an outage.
        for children in ([child for child in self._children if child not in servers], servers):
            for child in children:
                child.end_within(max(0.0, kill_at - time.monotonic()))
            while any(child.code is None for child in children) and time.monotonic() < kill_at + _KILL_PATIENCE_S:
                if signal.SIGINT in self.signals[1:] and time.monotonic() < kill_at:
                    kill_at = time.monotonic()
                    for child in self._children:
                        child.end_within(0)
                time.sleep(_POLL_S)
        for child in self._children:
            if child.code is None:
                logger.warning("{} does not end. Look for its processes by hand.", child.part.name)
            child.close()


@contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int], None]) -> Iterator[None]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    before = {
        number: signal.signal(number, lambda received, _: handler(received))
        for number in numbers
        if not (number == signal.SIGHUP and under_nohup)
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
