"""Dynamic sampling replaces the groups that teach nothing. Equal rewards are not enough to tell."""

from contracts.config import Config
from contracts.records import Group
from orchestrator.scheduling.advantages import advantage_function, length_penalty


def teaches_despite_equal_rewards(group: Group, config: Config) -> bool:
    """Through a teacher, a length penalty, or an advantage that looks further. False where the scheduler won't ask."""
    env = next(env for env in config.orchestrator.env if env.label == group.env)
    if not config.orchestrator.filters(env) or len({rollout.reward for rollout in group.rollouts}) > 1:
        return False
    rewards = [rollout.reward - length_penalty(rollout, group.env, config) for rollout in group.rollouts]
    return bool(group.distill_weight) or any(advantage_function(config)(rewards, group))
