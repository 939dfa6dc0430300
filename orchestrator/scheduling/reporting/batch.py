"""A step's metrics that follow from its batch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from contracts.config.env import EnvConfig
from contracts.records import Group, Rollout
from contracts.roles import by_role, episodes, is_constant

DROPPED = ("replaced", "filtered", "skipped", "evictions")  # the ways in which a group leaves untrained


def batch_metrics(step: int, groups: Sequence[Group], measured: Mapping[str, Any]) -> dict[str, Any]:
    """The batch's figures, overall and under `env`, joined with those `measured` while it was collected."""
    by_env: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        by_env[group.env].append(group)
    envs = {name: dict(values) for name, values in measured["env"].items()}
    for name, own in by_env.items():
        envs.setdefault(name, {}).update(_figures(step, own), **reward_parts(own))
        if levels := sorted(group.level for group in own if group.level is not None):
            envs[name] |= {"level": fmean(levels), "levels": dict(Counter(f"{level:g}" for level in levels))}
    for figures in envs.values() if groups else ():
        figures["share"] = figures.get("groups", 0) / len(groups)
    row = {**(_figures(step, groups) if groups else {}), **measured, "env": envs}
    for figures in (row, *envs.values()):
        if "reward" in figures:
            figures["left_out_share"] = left_out_of_batches(figures)
    return row


def left_out_of_batches(*figures: Mapping[str, Any]) -> float:
    """The share of groups that some steps' means leave out. It is told from the counts, which older runs have too."""
    dropped = sum(each.get(key, 0) for each in figures for key in DROPPED)
    return float(dropped and dropped / (dropped + sum(each.get("groups", 0) for each in figures)))


def shown_reward(env: EnvConfig, figures: Mapping[str, Any]) -> tuple[str, float]:
    """A reward that is relative to its group has the same mean at every step, so its metric is shown instead."""
    if env.eval_metric in figures["components"]:
        return f"{env.label} {env.eval_metric}", figures["components"][env.eval_metric]
    return env.label, figures["reward"]


def reward_parts(groups: Sequence[Group]) -> dict[str, Any]:
    """The mean of each component and, where there are roles, each role's own figures."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    roles = {
        role: {"reward": fmean(each.reward for each in own), "components": _component_means(own)}
        for role, own in by_role(rollouts).items()
        if role
    }
    return {"components": _component_means(rollouts), **({"roles": roles} if roles else {})}


def _component_means(rollouts: Iterable[Rollout]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.components.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def _figures(step: int, groups: Sequence[Group]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in episodes(group.rollouts)]
    staleness = [step - 1 - rollout.start_version for rollout in rollouts]
    return {
        "groups": len(groups),
        "rollouts": len(rollouts),
        "reward": fmean(rollout.reward for rollout in rollouts),
        "max_reward": max(rollout.reward for rollout in rollouts),
        "completion_tokens": fmean(rollout.completion_tokens for rollout in rollouts),
        "turns": fmean(rollout.calls for rollout in rollouts),
        "tool_errors": fmean(rollout.tool_errors for rollout in rollouts),
        "truncated_share": fmean(rollout.truncated for rollout in rollouts),
        "constant_share": fmean(is_constant(group.rollouts) for group in groups),
        "zero_advantage_share": fmean(not _has_advantage(group) for group in groups),
        "rollout_s": fmean(rollout.duration_s for rollout in rollouts),
        "staleness": fmean(staleness),
        "max_staleness": max(staleness),
    }


def _has_advantage(group: Group) -> bool:
    return any(rollout.advantage or group.distill_weight for rollout in group.rollouts if not rollout.masked)
