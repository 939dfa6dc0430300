"""How to read an evaluation's line of metrics. Older runs' lines lack the newer figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Figures = Mapping[str, Any]


@dataclass(frozen=True)
class EvalPoint:
    step: int
    reward: float | None  # None if every rollout failed
    stderr: float | None
    examples: int | None
    failures: int
    training_rows: int
    left_out: float


def eval_points(row: Figures) -> dict[str, EvalPoint]:
    """Of one step, by environment."""
    rewards, results, points = row.get("eval", {}), row.get("eval_env", {}), {}
    for name in rewards | results:
        get = (result := results.get(name, {})).get
        counts = get("examples"), get("failures", 0), get("training_rows", 0), left_out_of_evaluation(result)
        points[name] = EvalPoint(row["step"], rewards.get(name), get("stderr"), *counts)
    return points


def left_out_of_evaluation(result: Figures) -> float:
    """Of one environment's rollouts. An older run counts only whole examples."""
    failed = result.get("failures", 0)
    return float(result.get("left_out_share", failed and failed / (failed + result["examples"])))


def ranked_rewards(row: Figures) -> dict[str, float]:
    """What versions are compared by. One that hangs on the hard examples must not win on the rest."""
    return {name: row.get("eval_env", {}).get(name, {}).get("reward_floor", mean) for name, mean in row["eval"].items()}


def failed_envs(row: Figures) -> list[str]:
    """Those that have no mean, since all of their examples failed."""
    return [
        name for name, figures in row.get("eval_env", {}).items() if figures["failures"] and not figures["examples"]
    ]
