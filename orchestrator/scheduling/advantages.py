"""From a group's rewards to its rollouts' advantages."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from loguru import logger
from msgspec.structs import replace

from contracts.config import Config
from contracts.records import Group, Rollout
from contracts.roles import by_role, is_constant
from inflight_common.errors import ConfigError, RunError, in_one_line
from inflight_common.user_code import configured_function

_EPSILON = 1e-4

Advantage = Callable[[list[float], Group], Sequence[float]]


def assign_advantages(groups: Sequence[Group], config: Config) -> None:
    """Set each rollout's `advantage` and `masked`. With GDPO, `groups` must be a whole batch."""
    algorithm = config.trainer.algorithm
    function = advantage_function(config)
    for group in (part for whole in groups for part in _roles_apart(whole)):
        for rollout, advantage in zip(group.rollouts, function(_penalised(group, config), group), strict=True):
            rollout.advantage = advantage
            rollout.masked = algorithm.mask_truncated and rollout.truncated
    if algorithm.advantage == "gdpo":
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        # Each group sums to 0, so the batch is centred already, and a constant group stays exactly 0.
        spread = _spread([rollout.advantage for rollout in rollouts])
        for rollout in rollouts:
            rollout.advantage /= spread


def teaches_despite_equal_rewards(group: Group, config: Config) -> bool:
    """Through a teacher, a length penalty, or an advantage that looks further. Only some schedulers ask."""
    env = next(env for env in config.orchestrator.env if env.label == group.env)
    asked = config.orchestrator.filters(env) or config.orchestrator.curriculum
    if not asked or not is_constant(group.rollouts):
        return False
    advantages = (advantage_function(config)(_penalised(part, config), part) for part in _roles_apart(group))
    return bool(group.distill_weight) or any(map(any, advantages))


def _roles_apart(group: Group) -> list[Group]:
    """Pooled, a seat's edge over the other would count as the merit of its moves."""
    return [replace(group, rollouts=own) for own in by_role(group.rollouts).values()]


def advantage_function(config: Config) -> Advantage:
    """Raises `ConfigError` if the user's own can't be loaded."""
    name, args = config.trainer.algorithm.advantage, config.trainer.algorithm.advantage_args
    return _BUILT_IN.get(name) or _checked(
        configured_function("trainer.algorithm.advantage", name, ("rewards", "group"), args), name
    )


def centred(rewards: list[float], group: Group) -> list[float]:
    # Rounding must not give a constant group an advantage: the trainer passes over those with none.
    mean = rewards[0] if min(rewards) == max(rewards) else fmean(rewards)
    return [reward - mean for reward in rewards]


def grpo(rewards: list[float], group: Group) -> list[float]:
    deviations = centred(rewards, group)
    spread = _spread(deviations)
    return [deviation / spread for deviation in deviations]


def rloo(rewards: list[float], group: Group) -> list[float]:
    return [deviation * len(rewards) / max(len(rewards) - 1, 1) for deviation in centred(rewards, group)]


def maxrl(rewards: list[float], group: Group) -> list[float]:
    if (lowest := min(rollout.reward for rollout in group.rollouts)) < 0:
        raise ConfigError(
            f'advantage "maxrl" needs rewards of 0 or more, and {group.env} gave {lowest}. '
            "Shift its rewards, or set another trainer.algorithm.advantage."
        )
    floored = [max(reward, 0.0) for reward in rewards]  # a length penalty can take one below 0
    mean = fmean(floored)
    return [deviation / mean if mean > 0 else 0.0 for deviation in centred(floored, group)]


def gdpo(rewards: list[float], group: Group) -> list[float]:
    """The weighted sum of each component's standard score. The length penalties are one more component."""
    rollouts = group.rollouts
    columns = [
        (weight, [rollout.components.get(name, 0.0) for rollout in rollouts])
        for name, weight in group.reward_weights.items()
    ] or [(1.0, [rollout.reward for rollout in rollouts])]
    columns.append((1.0, [round(r - rollout.reward, 12) for r, rollout in zip(rewards, rollouts, strict=True)]))
    scores = [[weight * score for score in grpo(values, group)] for weight, values in columns]
    return [sum(row) for row in zip(*scores, strict=True)]


_BUILT_IN: dict[str, Advantage] = {"centred": centred, "grpo": grpo, "rloo": rloo, "maxrl": maxrl, "gdpo": gdpo}


def _spread(deviations: Sequence[float]) -> float:
    """The sample standard deviation, kept away from 0."""
    return math.hypot(*deviations) / math.sqrt(max(len(deviations) - 1, 1)) + _EPSILON


def _penalised(group: Group, config: Config) -> list[float]:
    return [rollout.reward - length_penalty(rollout, group.env, config) for rollout in group.rollouts]


def length_penalty(rollout: Rollout, env_name: str, config: Config) -> float:
    algorithm, orchestrator = config.trainer.algorithm, config.orchestrator
    penalty = algorithm.length_penalty * rollout.completion_tokens
    if algorithm.overlong_penalty and rollout.calls:
        env = next((env for env in orchestrator.env if env.label == env_name), None)
        sampling = orchestrator.sampling_of(env) if env else orchestrator.sampling
        context_left = max(config.model.max_seq_len * rollout.calls - rollout.prompt_tokens, 1)
        allowed = min(sampling.max_tokens * rollout.calls, context_left) if sampling.max_tokens else context_left
        unused = 1 - rollout.completion_tokens / allowed
        penalty += algorithm.overlong_penalty * min(max(1 - unused / algorithm.overlong_share, 0), 1)
    return penalty


def _checked(function: Advantage, name: str) -> Advantage:
    def checked(rewards: list[float], group: Group) -> list[float]:
        try:
            result = function(rewards, group)
        except Exception as error:  # after a restart it would get the same group
            logger.opt(exception=error).debug("{} failed", name)
            raise RunError(f"{name} raised {in_one_line(error)}. Mend it, and run the command again.") from None
        try:
            advantages = [float(value) for value in result]
        except (TypeError, ValueError):
            advantages = []
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise RunError(f"{name} must return one finite number for each of {len(rewards)} rewards, not {result!r}.")
        return advantages

    return checked
