"""An evaluation's figures for one environment."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from contracts.config.orchestrator import EvalConfig
from contracts.records import Group
from contracts.roles import episodes
from orchestrator.scheduling.reporting.batch import reward_parts


def pass_at(k: int, rollouts: int, passed: int) -> float:
    """The chance that k rollouts, drawn without replacement from these, hold one that passed."""
    return 1 - math.comb(rollouts - passed, k) / math.comb(rollouts, k)


def summarise(groups: Sequence[Group], failures: int, config: EvalConfig) -> dict[str, Any]:
    """`failures` are examples with no score at all. A group lacks those of its rollouts that have none."""
    played = [episodes(group.rollouts) for group in groups]
    size, rollouts = config.rollouts_per_example, [rollout for own in played for rollout in own]
    asked = size * (len(groups) + failures)
    left_out = asked - len(rollouts)
    result: dict[str, Any] = {"examples": len(groups), "failures": failures, "left_out_share": left_out / max(1, asked)}
    if not groups:
        return result | {"reward": None, "reward_floor": None}
    rewards = [rollout.reward for rollout in rollouts]
    means = [fmean(rollout.reward for rollout in own) for own in played]
    passes = [sum(rollout.reward >= config.pass_reward for rollout in own) for own in played]
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    return result | {
        "reward": fmean(means),
        "reward_floor": fmean([*rewards, *[min(0.0, *rewards)] * left_out]) if left_out else fmean(means),
        # Over examples: the rollouts of one example are not independent.
        "stderr": stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "pass_at": {str(k): fmean(pass_at(k, size, passed) for passed in passes) for k in ks},
        "completion_tokens": fmean(rollout.completion_tokens for rollout in rollouts),
        "truncated_share": fmean(rollout.truncated for rollout in rollouts),
        **reward_parts(groups),
        "versions": [min(r.start_version for r in rollouts), max(r.end_version for r in rollouts)],
    }
