"""The rules: each turns the histories of the environments, or of one environment's levels, into a weight for each."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

from contracts.config.curriculum import FIXED, CurriculumConfig
from inflight_common.errors import ConfigError
from inflight_common.user_code import configured_function
from orchestrator.scheduling.core.curriculum.history import History

Key = TypeVar("Key", str, float)
Rule = Callable[[dict[Key, History], int], Mapping[Key, float]]

_STANDARD_ERRORS = 3  # of a rise that are put down to chance; the rule looks at every step, so 2 would often be passed
_GAIN = 8
_NEXT_LEVEL = 0.3
_MASTERED = 0.2  # for all of those levels together
_GUESS_GROUPS = 2  # what the level below counts for, in judging one that has hardly been seen
_HELD_BACK = 0.85
_TRIAL_GROUPS = 128  # after which a level has to show a rise, or it holds the harder ones back no more


def progress(histories: dict[str, History], step: int) -> dict[str, float]:
    """Only a rise beyond chance earns a weight above 1, so noise never gets what another environment can't use."""
    best = max(each.progress for each in histories.values())

    def lead(each: History) -> float:
        beyond_chance = each.significance - _STANDARD_ERRORS
        return each.teaching * each.progress / best * beyond_chance / each.significance if beyond_chance > 0 else 0

    return {name: 1 + _GAIN * lead(each) for name, each in histories.items()}


def frontier(histories: dict[float, History], step: int) -> dict[float, float]:
    """The easiest level that is being learned comes first: it holds the harder ones back, as far as it has promise."""
    promise = _promise(histories)
    most = max(promise.values())
    weights, left = {}, 1.0
    for level, each in histories.items():
        relative = promise[level] / most if most else 1
        weights[level] = left * relative
        learning = each.groups < _TRIAL_GROUPS or each.significance > _STANDARD_ERRORS
        if learning and (most or not each.groups):
            left *= 1 - _HELD_BACK * relative**2
    peak = max(weights, key=weights.__getitem__)
    easier = [level for level in weights if level < peak]
    return weights | {level: max(weights[level], _MASTERED * weights[peak] / len(easier)) for level in easier}


def _promise(histories: dict[float, History]) -> dict[float, float]:
    """How far a level's rewards spread, and at least a part of what the level below it suggests."""
    promise: dict[float, float] = {}
    spread_below, reward_below = 0.0, None
    for level, each in histories.items():
        guess = _GUESS_GROUPS * (reward_below is not None)
        spread = (each.groups * each.spread + guess * spread_below) / max(each.groups + guess, 1)
        fall = reward_below - each.reward if each.groups and reward_below is not None else 0
        promise[level] = max(spread, _NEXT_LEVEL * max(spread_below, fall))
        spread_below, reward_below = spread, each.reward if each.groups else reward_below
    return promise


def rule_for(config: CurriculumConfig | None, key: str) -> Rule[Any] | None:
    """That of `mix` or `difficulty`, or None if it is fixed. Raises `ConfigError` if the user's own can't be loaded."""
    name, args = config.rule(key) if config else (FIXED, {})
    if name == FIXED:
        return None
    built_in: dict[str, Rule[Any]] = {"progress": progress, "frontier": frontier}
    if name in built_in:
        return built_in[name]
    function = configured_function(f"orchestrator.curriculum.{key}", name, ("histories", "step"), args)
    return _checked(function, f'orchestrator.curriculum.{key}: "{name}"')


def _checked(function: Callable[..., Any], label: str) -> Rule[Any]:
    def checked(histories: dict[Any, History], step: int) -> Mapping[Any, float]:
        try:
            weights = function(dict(histories), step)
        except Exception as error:
            raise ConfigError(
                f"{label} raised {type(error).__name__} for step {step}: {error}. Mend it, and resume."
            ) from error
        whole = isinstance(weights, Mapping) and weights.keys() == histories.keys()
        if not (whole and all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in weights.values())):
            raise ConfigError(
                f"{label} returned {weights!r:.200} for step {step}. "
                f"Return a dict with a finite weight of 0 or more for each of {list(histories)!r:.200}."
            )
        return {key: float(weights[key]) if any(weights.values()) else 1.0 for key in histories}

    return checked
