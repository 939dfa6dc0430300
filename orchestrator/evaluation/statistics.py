"""An evaluation's figures for one environment."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from contracts.records import Group
from orchestrator.reporting.batch import component_means


def pass_at(k: int, rollouts: int, passed: int) -> float:
    """The chance that k rollouts, drawn without replacement from these, hold one that passed."""
    return 1 - math.comb(rollouts - passed, k) / math.comb(rollouts, k)


def summarise(groups: Sequence[Group], failures: int, pass_reward: float) -> dict[str, Any]:
    """Examples that failed are counted apart, and enter no mean."""
    result: dict[str, Any] = {"examples": len(groups), "failures": failures, "reward": None}
    if not groups:
        return result
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    means = [fmean(rollout.reward for rollout in group.rollouts) for group in groups]
    size = len(groups[0].rollouts)
    passes = [sum(rollout.reward >= pass_reward for rollout in group.rollouts) for group in groups]
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    return result | {
        "reward": fmean(means),
        # Over examples: the rollouts of one example are not independent.
        "stderr": stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "pass_at": {str(k): fmean(pass_at(k, size, passed) for passed in passes) for k in ks},
        "completion_tokens": fmean(rollout.completion_tokens for rollout in rollouts),
        "truncated_share": fmean(rollout.truncated for rollout in rollouts),
        "components": component_means(groups),
        "versions": [min(r.start_version for r in rollouts), max(r.end_version for r in rollouts)],
    }
