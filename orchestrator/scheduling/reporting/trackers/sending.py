"""Sends a run's metrics to one tracker."""

import importlib
from collections.abc import Callable

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.vitals import vitals
from orchestrator.scheduling.reporting.metrics_reader import MetricsReader
from orchestrator.scheduling.reporting.trackers.tracker import Point, Tracker


def send_metrics(
    name: str, config: Config, folder: RunFolder, go_on: Callable[[], bool], beat: Callable[[], None]
) -> None:
    """`go_on` waits for a moment. Once it says no, what is left is sent. `beat` is a sign of life."""
    try:
        client = importlib.import_module(f"orchestrator.scheduling.reporting.trackers.{name}").Client
        beat()
        tracker: Tracker = client(config, folder, folder.path / "trackers" / name)
        vitals.running()
        reader, last_round = MetricsReader(folder, tracker.last_step, tracker.last_evaluation), False
        while True:
            for steps, evaluations in reader.read():
                if folder.lineages.newest().name != folder.lineage:
                    raise RunError("the run went back to an earlier step meanwhile.")
                points = [*(Point.of(row, False) for row in steps), *(Point.of(row, True) for row in evaluations)]
                if points:
                    tracker.send(sorted(points, key=lambda point: point.step))
                beat()
            if last_round:
                return tracker.close()
            last_round = not go_on()
    except RunError:
        raise
    except Exception as error:  # clients raise many unrelated types
        raise RunError(f"{type(error).__name__}: {' '.join(str(error).split())}") from None
