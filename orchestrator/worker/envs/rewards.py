"""What adapters need alike to call users' reward functions."""

import math
from collections.abc import Container, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def component_name(function: Any, taken: Container[str]) -> str:
    """Two lambdas, or two partials of one function, get different names."""
    named = getattr(function, "func", function)  # a partial has no name of its own
    base = str(getattr(function, "__name__", None) or getattr(named, "__name__", type(named).__name__))
    name, number = base, 1
    while name in taken:
        number += 1
        name = f"{base}_{number}"
    return name


def finite(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def reward_number(value: Any, name: str) -> float:
    if (number := finite(value)) is None:
        raise ValueError(f"the reward function {name} returned {value!r}, which is not a finite number")
    return number


def reward_key(rewards: Container[str], player: str) -> str:
    """A player without a reward of its own gets its role's."""
    return player if player in rewards else player.partition("#")[0]


def of_role(rewards: Mapping[str, T], player: str) -> T:
    if (key := reward_key(rewards, player)) not in rewards:
        whose = f"the role {player}" if player else "the calls that were made outside any role"
        raise ValueError(f"there are rewards for the roles {list(rewards)!r:.200}, and none for {whose}")
    return rewards[key]


def one_each(values: Any, size: int, name: str) -> list[Any]:
    """What a reward function gave for a group."""
    if isinstance(values, str | dict) or not hasattr(values, "__len__"):
        raise ValueError(f"the reward function {name} returned {values!r} for a group, and not a list of {size} scores")
    if len(values) != size:
        raise ValueError(f"the reward function {name} gave {len(values)} scores to a group of {size}")
    return list(values)
