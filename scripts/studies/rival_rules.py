"""Published rules of a curriculum, as functions that a config can name. The moving means stand in for their own."""

import math

from orchestrator.scheduling.core.curriculum.history import History

_TEMPERATURE = 0.1


def sec(histories: dict[object, History], step: int) -> dict[object, float]:
    """A softmax of the mean absolute advantage."""
    return _softmax({key: each.spread for key, each in histories.items()})


def dump(histories: dict[object, History], step: int) -> dict[object, float]:
    """The same, with a bonus for what has seldom been drawn."""
    log_all = math.log(sum(each.groups for each in histories.values()) + 1)
    return _softmax({key: each.spread + math.sqrt(2 * log_all / (each.groups + 1)) for key, each in histories.items()})


def rlve(histories: dict[float, History], step: int) -> dict[float, float]:
    """The first level that has yet to reach 0.9 over 8 groups, and the three below it."""
    open_levels = [at for at, each in enumerate(histories.values()) if each.groups < 8 or each.reward < 0.9]
    top = open_levels[0] if open_levels else len(histories) - 1
    return {level: float(top - 3 <= at <= top) for at, level in enumerate(histories)}


def _softmax(scores: dict[object, float]) -> dict[object, float]:
    return {key: math.exp((score - max(scores.values())) / _TEMPERATURE) for key, score in scores.items()}
