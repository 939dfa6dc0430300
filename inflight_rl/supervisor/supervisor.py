"""Starts the parts and keeps them going, until one fails for good, a signal comes, or the work is done."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from contracts.store.processes import Listing, Process
from contracts.store.saving import unfinished_bytes
from inflight_common.errors import ExitCode
from inflight_common.host.torch_variables import torch_variables
from inflight_common.runtime import clock
from inflight_common.runtime.logs import output_to_terminal
from inflight_common.runtime.managed import KILL_PATIENCE_S
from inflight_common.runtime.preloading import CAN_FORK, Preloader
from inflight_common.runtime.stopping import Grace, stop_signals
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from inflight_rl.data.completion import trainer_has_work
from inflight_rl.supervisor.group import RestartGroup
from inflight_rl.supervisor.part import Child, Part

_POLL_S = 0.05
_LOOK_S = 0.25


class Supervisor:
    def __init__(self, config: Config, folder: RunFolder, listing: Listing) -> None:
        self.config, self._folder, self._listing = config, folder, listing
        self._groups: list[RestartGroup] = []
        self._preloader: Preloader | None = None
        self.signals: list[int] = []  # those received, in order
        self._stop_by = math.inf  # however far a save has got

    def run(
        self, parts: Sequence[Part], warnings: Mapping[int, float] = {}, may_restart: Callable[[], bool] = lambda: True
    ) -> ExitCode:
        """Returns, or raises the failure that ended the run, only once no process of the run is left.

        `warnings` are more signals to stop on, each with the seconds that are left after it.
        """

        def on_signal(number: int) -> None:
            left_s = 0 if number == signal.SIGINT and self.signals else warnings.get(number, math.inf)
            self._stop_by = min(self._stop_by, clock.now() + left_s)
            self.signals.append(number)

        with _handled([*stop_signals(), *warnings], on_signal):
            try:
                self._preloader = _preloader_for(parts)
                for group in _in_groups(parts):
                    self._groups.append(RestartGroup(group, self.config, self._folder, may_restart))
                    if not (self._preloader and group[0].preloads):
                        self._groups[-1].start()
                vitals.running()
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
        look_at, listed, shown = 0.0, list[Process](), list[Process]()
        while not self.signals:
            self._start_preloaded()
            if clock.now() >= look_at:
                look_at, listed = clock.now() + _LOOK_S, self._folder.processes.alive()
                for group in self._groups:
                    if group.role == "trainer" and group.finished and trainer_has_work(self.config, self._folder):
                        group.recall()
                        last_wait = None
            for group in self._groups:
                group.tend(listed)
            if (parts := [part for group in self._groups for part in group.as_listed()]) != shown:
                self._listing.update(parts=(shown := parts))
            working = [group for group in self._groups if not (group.finished or group.only_serves)]
            if not working:
                return True
            if not last_wait and any(group.finished for group in self._groups):
                advice = f"Its log is in {self._folder.logs}. For a longer last evaluation, raise stall_timeout_s."
                what = f"the {working[0].role} to finish"
                last_wait = Wait(what, self.config.stall_timeout_s, advice, self._folder.processes.trainer_step)
            if last_wait:
                last_wait.check()
            time.sleep(_POLL_S)
        logger.info("stopping, within {:g} s. Another Ctrl-C stops at once.", self.config.cluster.stop_timeout_s)
        return False

    def _start_preloaded(self) -> None:
        waiting = [group for group in self._groups if not group.children]
        if waiting and self._preloader and self._preloader.settled():
            for group in waiting:
                group.start(self._preloader)
            self._preloader.release()

    def _stop(self) -> None:
        vitals.state = "stopping"
        self._listing.update(parts=[])
        everyone = [child for group in self._groups for child in group.children]
        servers = [child for child in everyone if child.part.role == "inference"]
        grace_s = self.config.cluster.stop_timeout_s
        with closing(Grace(grace_s, partial(unfinished_bytes, self._folder.path))) as grace:
            # Servers go last, so that their clients don't take the stop for an outage.
            self._end([child for child in everyone if child not in servers], grace)
            self._end(servers, grace)
        if self._preloader:
            self._preloader.close(0)
        for child in everyone:
            if child.exit is None:
                logger.warning("{} does not end. Look for its processes by hand.", child.part.name)

    def _end(self, children: Sequence[Child], grace: Grace) -> None:
        ordered, usual_end = math.inf, grace.ends_at
        while any(child.exit is None for child in children) and clock.now() < ordered + KILL_PATIENCE_S:
            if (kill_at := min(grace.ends_at, self._stop_by)) != ordered:
                for child in children:
                    child.end_within(max(0.0, kill_at - clock.now()))
                ordered = kill_at
            if usual_end < clock.now() < kill_at:
                logger.info("the trainer is still saving, so the stop waits for it. Another Ctrl-C stops at once.")
                usual_end = math.inf
            time.sleep(_POLL_S)


def _preloader_for(parts: Sequence[Part]) -> Preloader | None:
    if not CAN_FORK or sum(bool(part.preloads) for part in parts) < 2:
        return None
    modules = [module for part in parts for module in part.preloads]
    return Preloader(modules, torch_variables(), on_output=output_to_terminal, stdout=None)


def _in_groups(parts: Sequence[Part]) -> list[list[Part]]:
    groups: dict[object, list[Part]] = {}
    for index, part in enumerate(parts):
        groups.setdefault("trainer" if part.role == "trainer" else index, []).append(part)
    return list(groups.values())


@contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
