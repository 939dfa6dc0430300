"""Makes a rubric's failures visible.

verifiers logs a reward function's exception and goes on with 0.0, which would be trained on as a real score.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import verifiers as vf

from orchestrator.envs.blocking import Awaited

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
    return {_name(f): weight for part in parts(rubric) for f, weight in zip(part.funcs, part.weights, strict=True)}


def watch(rubric: Any) -> None:
    """Wrap the reward functions that are not yet wrapped. Environments may add more as they run."""
    for part in parts(rubric):
        part.funcs[:] = [f if hasattr(f, "watched") else _watched(f, part._is_group_func(f)) for f in part.funcs]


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


def _name(function: Any) -> str:
    named = getattr(function, "func", function)  # a partial has no name of its own
    return str(getattr(function, "__name__", None) or getattr(named, "__name__", type(named).__name__))


def _number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"the reward function {name} returned {value!r}, which is not a finite number")
    return number


def _watched(function: Callable[..., Any], scores_group: bool) -> Callable[..., Any]:
    call, name = Awaited(function), _name(function)

    @wraps(function)  # verifiers picks the arguments by the signature
    async def watched(*args: Any, **kwargs: Any) -> float | list[float]:
        try:
            result = await call(*args, **kwargs)
            if not scores_group:
                return _number(result, name)
            sizes = {len(kwargs[key]) for key in ("states", "completions", "prompts", "answers") if key in kwargs}
            if sizes - {len(result)}:
                raise ValueError(f"the reward function {name} gave {len(result)} scores to a group of {sizes.pop()}")
            return [_number(value, name) for value in result]
        except Exception as error:
            _errors.get([]).append(error)
            raise

    watched.__name__ = name
    vars(watched)["watched"] = True
    return watched
