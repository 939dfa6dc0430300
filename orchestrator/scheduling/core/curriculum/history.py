"""What a rule is told about an environment or a level, and the running sums behind it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.scheduling.core.journal import Outcome, Tally

_RECENT_GROUPS = 32


@dataclass(frozen=True)
class History:
    groups: int  # ever counted
    reward: float  # this and the next two are moving means over the latest groups
    spread: float  # the mean distance of a reward from its group's mean
    teaching: float  # the share of groups that teach anything
    progress: float  # the rise of the reward in a step, in standard deviations of a group's mean
    significance: float  # that rise, in its standard errors


def outcome_of(rewards: Sequence[float], teaches: bool) -> Outcome:
    if min(rewards) == max(rewards):  # rounding must not give it a spread
        return Outcome(float(rewards[0]), 0.0, teaches)
    mean = math.fsum(rewards) / len(rewards)
    return Outcome(mean, math.fsum(abs(reward - mean) for reward in rewards) / len(rewards), True)


def add(tally: Tally, outcome: Outcome, version: int) -> None:
    """In the trend, a group weighs as much as the tally's age. So the memory grows with the run."""
    tally.groups += 1
    recent = min(tally.groups, _RECENT_GROUPS)
    tally.reward += (outcome.reward - tally.reward) / recent
    tally.spread += (outcome.spread - tally.spread) / recent
    tally.teaching += (outcome.teaches - tally.teaching) / recent
    t, y = version - tally.first_version, outcome.reward - tally.first_reward
    w = max(t, 0) + 1
    terms = w, w * t, w * t * t, w * y, w * t * y, w * y * y, w * w, w * w * t, w * w * t * t
    tally.sums = [total + term for total, term in zip(tally.sums or [0.0] * len(terms), terms, strict=True)]


def history(tally: Tally, strata: Sequence[Tally]) -> History:
    """The trend is a weighted regression of the groups' means on their versions, with an intercept for each stratum.

    So a move to harder levels does not hide progress. Its error is that of a reward with no trend.
    """
    weight = stt = sty = syy = variance = 0.0
    for w, wt, wtt, wy, wty, wyy, ww, wwt, wwtt in (each.sums for each in strata if each.groups):
        mean_t, scatter = wt / w, max(wyy - wy * wy / w, 0)
        weight, stt, sty, syy = weight + w, stt + wtt - wt * mean_t, sty + wty - wy * mean_t, syy + scatter
        variance += scatter / w * (wwtt - 2 * mean_t * wwt + mean_t * mean_t * ww)
    known = variance > 0 and stt > 0
    progress = sty / stt / math.sqrt(syy / weight) if known else 0.0
    significance = sty / math.sqrt(variance) if known else 0.0
    return History(tally.groups, tally.reward, tally.spread, tally.teaching, progress, significance)
