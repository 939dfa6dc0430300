"""Follows a run's metrics, and logs each problem as it appears and as it ends."""

import threading
from collections import deque
from collections.abc import Callable, Mapping

import anyio
from loguru import logger

from contracts.config import Config
from contracts.store.edits import edits
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row
from orchestrator.scheduling.reporting.health.checks import Health
from orchestrator.scheduling.reporting.health.problem import Problem
from orchestrator.scheduling.reporting.metrics_reader import MetricsReader

LOG_PREFIX = "health: "
_INTERVAL_S = 2.0
_RECENT_STEPS = 64
_GROWTH = 10  # a problem is logged again once it has cost this many times as much


class HealthMonitor:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        self._reader, self._health = MetricsReader(folder), Health(config, edits(folder))
        self._recent = deque[Row](maxlen=_RECENT_STEPS)
        self._lock = threading.Lock()
        self._resumed_at = max(folder.batches.newest(), folder.weights.newest()) + 1
        self._logged: dict[tuple[str, str | None], int] = {}  # the count that each had then

    async def watch(self, collecting: Callable[[], Mapping[str, Row]]) -> None:
        """For what comes between steps: evaluations, and a step that is never filled."""
        while True:
            await anyio.sleep(_INTERVAL_S)
            await anyio.to_thread.run_sync(self.log_changes, collecting(), abandon_on_cancel=True)

    def row(self, step: int) -> Row:
        """Of a step that has just been published."""
        with self._lock:
            self._read()
            return next((row for row in self._recent if row["step"] == step), {"step": step})

    def log_changes(self, collecting: Mapping[str, Row] | None = None) -> None:
        with self._lock:
            self._read()
            for problem in self._health.problems(collecting, self._resumed_at):
                self._log(problem)

    def at_end(self) -> list[Problem]:
        """Those that the run ends with."""
        with self._lock:
            self._read()
            self._health.end(self._folder.metrics)
            return [problem for problem in self._health.problems() if not problem.over]

    def _read(self) -> None:
        for steps, evaluations in self._reader.read():
            self._recent += steps
            for row in (*steps, *evaluations):
                self._health.add(row)

    def _log(self, problem: Problem) -> None:
        key = (problem.name, problem.env)
        if problem.over:
            if self._logged.pop(key, None) is not None:
                logger.info('{}"{}" is being learned from again.', LOG_PREFIX, problem.env)
        elif key not in self._logged or problem.count >= _GROWTH * max(self._logged[key], 1):
            self._logged[key] = problem.count
            logger.log("INFO" if problem.benign else "WARNING", "{}{}", LOG_PREFIX, problem.text)
