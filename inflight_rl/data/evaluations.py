"""The evaluations in a run's metrics."""

from dataclasses import dataclass

from contracts.store.metrics import Row
from orchestrator.scheduling.reporting.left_out import left_out_of_evaluation


@dataclass(frozen=True)
class EvalPoint:
    step: int
    reward: float | None  # None if every rollout failed
    stderr: float | None
    examples: int | None
    failures: int
    training_rows: int
    left_out: float


def eval_points(row: Row) -> dict[str, EvalPoint]:
    """Of one step, by environment."""
    rewards, results, points = row.get("eval", {}), row.get("eval_env", {}), {}
    for name in rewards | results:
        get = (result := results.get(name, {})).get
        counts = get("examples"), get("failures", 0), get("training_rows", 0), left_out_of_evaluation(result)
        points[name] = EvalPoint(row["step"], rewards.get(name), get("stderr"), *counts)
    return points
