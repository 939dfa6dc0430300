"""Makes a rubric's failures visible.

verifiers logs a reward function's exception and goes on with 0.0, which would be trained on as a real score.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import verifiers as vf

from orchestrator.envs.blocking import Awaited
from orchestrator.envs.rewards import component_name, finite, one_each, reward_number
from orchestrator.envs.verifiers.mathematics import WatchedPool

# Stands in for a metric that gave no number, since verifiers would multiply a NaN into the reward.
_ABSENT = math.ulp(0.0)

_errors: ContextVar[list[Exception]] = ContextVar("reward errors")


def parts(rubric: Any) -> Iterator[Any]:
    """A rubric and all those inside it."""
    yield rubric
    inner = [*getattr(rubric, "rubrics", []), *(env.rubric for env in getattr(rubric, "env_map", {}).values())]
    for each in inner:
        yield from parts(each)


def needs_group(rubric: Any) -> bool:
    # `has_group_rewards` misses a subclass that does its group scoring by overriding `score_group`.
    return any(part.has_group_rewards or _overrides(part, "score_group") for part in parts(rubric))


def can_score_alone(rubric: Any) -> bool:
    """`score_rollout` refuses a rubric with no functions, which `score_group` accepts."""
    return all(part.funcs or hasattr(part, "rubrics") or _overrides(part, "score_rollout") for part in parts(rubric))


def weights(rubric: Any) -> dict[str, float]:
    watch(rubric)
    return {f.__name__: w for part in parts(rubric) for f, w in zip(part.funcs, part.weights, strict=True) if w}


def components(state: Any) -> dict[str, float]:
    return {name: value for name, value in (state["metrics"] or {}).items() if value != _ABSENT}


def watch(rubric: Any) -> None:
    """Wrap the reward functions that are not yet wrapped. Environments may add more as they run."""
    names = {f.__name__ for part in parts(rubric) for f in part.funcs if hasattr(f, "watched")}
    for part in parts(rubric):
        for index, (function, weight) in enumerate(zip(part.funcs, part.weights, strict=True)):
            if not hasattr(function, "watched"):
                names.add(name := component_name(function, names))
                part.funcs[index] = _watched(function, name, part._is_group_func(function), weight)
        grades_mathematics = any(kind.__name__ == "MathRubric" for kind in type(part).__mro__)  # importing it is slow
        if grades_mathematics and isinstance(getattr(part, "executor", None), ProcessPoolExecutor):
            part.executor = WatchedPool(part, lambda: _errors.get([]))


@contextmanager
def raising_errors() -> Iterator[None]:
    """After the block, raise the first error of any watched function that it called."""
    errors: list[Exception] = []
    token = _errors.set(errors)
    try:
        yield
    except Exception:
        if not errors:  # otherwise this only follows from the first
            raise
    finally:
        _errors.reset(token)
    if errors:
        raise errors[0]


def _overrides(rubric: Any, method: str) -> bool:
    owner = next(kind for kind in type(rubric).__mro__ if method in vars(kind))
    return owner not in (vf.Rubric, vf.RubricGroup) and owner.__name__ != "EnvGroupRubric"


def _watched(function: Callable[..., Any], name: str, scores_group: bool, weight: float) -> Callable[..., Any]:
    call = Awaited(function)

    def number(value: Any) -> float:
        return _ABSENT if not weight and finite(value) is None else reward_number(value, name)

    @wraps(function)  # verifiers picks the arguments by the signature
    async def watched(*args: Any, **kwargs: Any) -> float | list[float]:
        try:
            result = await call(*args, **kwargs)
            if not scores_group:
                return number(result)
            lists = (kwargs[key] for key in ("states", "completions", "prompts", "answers", "infos") if key in kwargs)
            return [number(value) for value in one_each(result, len(next(lists, result)), name)]
        except Exception as error:
            _errors.get([]).append(error)
            raise

    watched.__name__ = name
    vars(watched)["watched"] = True
    return watched
