"""An episode with roles is stored as one `Rollout` for each player that is trained. These put them together again."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from contracts.records import Rollout


def by_role(rollouts: Sequence[Rollout]) -> dict[str | None, list[Rollout]]:
    """The rollouts that are compared with each other."""
    found: dict[str | None, list[Rollout]] = defaultdict(list)
    for rollout in rollouts:
        found[rollout.role].append(rollout)
    return found


def is_constant(rollouts: Sequence[Rollout]) -> bool:
    """Whether no role's rewards differ."""
    return all(len({each.reward for each in own}) == 1 for own in by_role(rollouts).values())


def comparable_rewards(rollouts: Sequence[Rollout]) -> tuple[float, ...]:
    """Each role's are moved to the mean of all, so that they differ only as they do within a role."""
    if len(roles := by_role(rollouts)) == 1:
        return tuple(each.reward for each in rollouts)
    mean = fmean(each.reward for each in rollouts)
    moved: list[float] = []
    for own in roles.values():
        rewards = [each.reward for each in own]
        own_mean = fmean(rewards) if len(set(rewards)) > 1 else rewards[0]  # rounding must not make them differ
        moved += [mean + (reward - own_mean) for reward in rewards]
    return tuple(moved)


def episodes(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """One for each episode, with the mean reward of its players and the sum of their work."""
    players: dict[int, list[Rollout]] = defaultdict(list)
    for position, rollout in enumerate(rollouts):
        players[-1 - position if rollout.episode is None else rollout.episode].append(rollout)
    return [own[0] if len(own) == 1 else _joined(own) for own in players.values()]


def _joined(players: list[Rollout]) -> Rollout:
    summed = ("calls", "prompt_tokens", "completion_tokens", "tool_errors")
    return replace(
        players[0],
        role=None,
        reward=fmean(each.reward for each in players),
        start_version=min(each.start_version for each in players),
        end_version=max(each.end_version for each in players),
        truncated=any(each.truncated for each in players),
        generation_s=min(sum(each.generation_s for each in players), players[0].duration_s),  # they may overlap
        **{name: sum(getattr(each, name) for each in players) for name in summed},
    )
