"""When rollouts ran and steps were trained, in a few stretches of consecutive steps."""

from collections.abc import Mapping
from typing import Any

from contracts.store.metrics import Row
from inflight_rl.report.sample import GroupSample, stratified

MAX_ROLLOUTS = 1500  # in one stretch
_MAX_STEPS = 8


def stretches(sample: GroupSample, rows: Mapping[int, Row]) -> list[dict[str, Any]]:
    """The start of the run, its middle and its end."""
    if not (steps := [step for step in sample.steps if rows.get(step, {}).get("phase") != "sft"]):
        return []
    per_step = sum(len(group.rollouts) for group in sample.summaries(steps[len(steps) // 2]))
    length = min(max(MAX_ROLLOUTS // max(1, per_step), 2), _MAX_STEPS, len(steps))
    firsts = sorted({0, (len(steps) - length) // 2, len(steps) - length})
    found = (_stretch(sample, steps[first : first + length], rows) for first in firsts)
    return [each for each in found if each["rollouts"]]


def _stretch(sample: GroupSample, steps: list[int], rows: Mapping[int, Row]) -> dict[str, Any]:
    ran = [(step, group, each) for step in steps for group in sample.summaries(step) for each in group.rollouts]
    ran = [each for each in ran if not each[1].demonstration]  # of a step that has no metrics yet
    ran.sort(key=lambda each: each[2].started_at)
    origin = ran[0][2].started_at if ran else 0.0
    trained = [row for step in steps if "time" in (row := rows.get(step, {})) and "train_s" in row]
    return {
        "first": steps[0],
        "last": steps[-1],
        "total": len(ran),
        "rollouts": [
            {
                "step": step,
                "env": group.env,
                "group_id": group.group_id,
                "reward": rollout.reward,
                "start": round(rollout.started_at - origin, 4),
                "seconds": round(rollout.duration_s, 4),
            }
            for step, group, rollout in stratified(ran, MAX_ROLLOUTS)
        ],
        "steps": [{"step": row["step"], "end": row["time"] - origin, "seconds": row["train_s"]} for row in trained],
    }
