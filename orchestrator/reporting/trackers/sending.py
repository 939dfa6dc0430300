"""Sends a run's metrics to one tracker."""

import importlib
from collections.abc import Callable

from contracts.config import Config
from contracts.errors import RunError
from contracts.store.folder import RunFolder
from contracts.vitals import vitals
from orchestrator.reporting.tail import Tail
from orchestrator.reporting.trackers.tracker import Point, Tracker

_POINTS_AT_ONCE = 50


def send_metrics(
    name: str, config: Config, folder: RunFolder, go_on: Callable[[], bool], beat: Callable[[], None]
) -> None:
    """`go_on` waits for a moment. Once it says no, what is left is sent. `beat` is a sign of life."""
    try:
        client = importlib.import_module(f"orchestrator.reporting.trackers.{name}").Client
        beat()
        tracker: Tracker = client(config, folder, folder.path / "trackers" / name)
        vitals.running()
        tail, last_round = Tail(folder, tracker.last_step, tracker.last_evaluation), False
        while True:
            steps, evaluations = tail.read()
            if folder.lineages.newest().name != folder.lineage:
                raise RunError("the run went back to an earlier step meanwhile.")
            rows = [*((row, False) for row in steps), *((row, True) for row in evaluations)]
            rows.sort(key=lambda each: (each[0]["step"], each[1]))
            for start in range(0, len(rows), _POINTS_AT_ONCE):
                tracker.send([Point.of(*each) for each in rows[start : start + _POINTS_AT_ONCE]])
                beat()
            beat()
            if last_round:
                return tracker.close()
            last_round = not go_on()
    except RunError:
        raise
    except Exception as error:  # clients raise many unrelated types
        raise RunError(f"{type(error).__name__}: {' '.join(str(error).split())}") from None
