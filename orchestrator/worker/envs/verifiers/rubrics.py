"""Makes a rubric's failures visible, and finds out how it must be scored.

verifiers logs a reward function's exception and goes on with 0.0, which would be trained on as a real score.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import verifiers as vf

from orchestrator.worker.envs.blocking import Awaited
from orchestrator.worker.envs.rewards import component_name, finite, one_each, reward_number
from orchestrator.worker.envs.verifiers.mathematics import WatchedPool

# Stands in for a metric that gave no number, since verifiers would multiply a NaN into the reward.
_ABSENT = math.ulp(0.0)

_errors: ContextVar[list[Exception]] = ContextVar("reward errors")


@dataclass(frozen=True)
class RubricInfo:
    of: list[Any]  # the functions, weights and executors that it holds for
    needs_group: bool
    can_score_alone: bool  # `score_rollout` refuses a rubric with no functions, which `score_group` accepts
    weights: dict[str, float]


def describe(rubric: Any) -> RubricInfo:
    """Also wraps the reward functions that are not yet wrapped. Environments may add more as they run."""
    parts = _parts(rubric)
    known: RubricInfo | None = vars(rubric).get("_inflight_info")
    if known and known.of == _contents(parts):
        return known
    _watch(parts)
    known = rubric._inflight_info = RubricInfo(
        _contents(parts),
        # `has_group_rewards` misses a subclass that does its group scoring by overriding `score_group`.
        any(part.has_group_rewards or _overrides(part, "score_group") for part in parts),
        all(part.funcs or hasattr(part, "rubrics") or _overrides(part, "score_rollout") for part in parts),
        {f.__name__: w for part in parts for f, w in zip(part.funcs, part.weights, strict=True) if w},
    )
    return known


def components(state: Any) -> dict[str, float]:
    return {name: value for name, value in (state["metrics"] or {}).items() if value != _ABSENT}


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


def _parts(rubric: Any) -> list[Any]:
    """A rubric and all those inside it."""
    parts = [rubric]
    for each in getattr(rubric, "rubrics", ()):
        parts += _parts(each)
    for env in getattr(rubric, "env_map", {}).values():
        parts += _parts(env.rubric)
    return parts


def _contents(parts: list[Any]) -> list[Any]:
    return [(part, *part.funcs, *part.weights, getattr(part, "executor", None)) for part in parts]


def _watch(parts: list[Any]) -> None:
    names = {f.__name__ for part in parts for f in part.funcs if hasattr(f, "watched")}
    for part in parts:
        is_group = partial(type(part)._is_group_func, part)
        for index, (function, weight) in enumerate(zip(part.funcs, part.weights, strict=True)):
            if not hasattr(function, "watched"):
                names.add(name := component_name(function, names))
                part.funcs[index] = _watched(function, name, is_group(function), weight)
        part._is_group_func = _remembered(is_group, part.funcs)  # it is asked thrice a function for every score
        grades_mathematics = any(kind.__name__ == "MathRubric" for kind in type(part).__mro__)  # importing it is slow
        if grades_mathematics and isinstance(getattr(part, "executor", None), ProcessPoolExecutor):
            part.executor = WatchedPool(part, lambda: _errors.get([]))


def _remembered(ask: Callable[[Any], bool], functions: list[Any]) -> Callable[[Any], bool]:
    answers = {id(each): (each, ask(each)) for each in functions}  # held, so that no other takes over its id
    return lambda function: answers[id(function)][1] if id(function) in answers else ask(function)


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
    vars(watched).update(watched=True, __signature__=inspect.signature(function))
    return watched
