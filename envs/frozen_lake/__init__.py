"""A game: cross Gymnasium's FrozenLake on a random map, one move a turn. The reward is 1 at the goal."""

from collections.abc import Iterator
from random import Random
from typing import Any

from frozen_lake.lake import Lake, draw_maps

SYSTEM_PROMPT = "You are @ on a frozen lake. Reach G, and avoid the holes H. Reply with one move: L, D, R or U."


def load_environment(
    size: int = 4, seed: int = 0, train: int = 1000, held_out: int = 100, system_prompt: str = SYSTEM_PROMPT
) -> Any:
    from frozen_lake.game import build_environment  # not at the top, since the trainer imports `demonstrations`

    if not 3 <= size <= 16 or train < 1 or held_out < 0:
        raise ValueError("size must be from 3 to 16, train positive, and held_out not negative")
    moves = _most_moves(size)
    training, evaluation = draw_maps(size, train, seed, False, moves), draw_maps(size, held_out, seed, True, moves)
    return build_environment(list(training), list(evaluation), system_prompt, moves)


def demonstrations(
    size: int = 4, seed: int = 0, count: int = 1000, system_prompt: str = SYSTEM_PROMPT, wander: bool = False
) -> Iterator[dict[str, Any]]:
    """Each move of the shortest ways across `count` maps, for `sft.function`. None is a map that any seed holds out.

    With `wander`, the moves are safe ones at random, which show the rules and not the goal.
    """
    rng, moves = Random(seed), _most_moves(size)
    for lake in map(Lake, draw_maps(size, count, seed, False, moves)):
        for move in (rng.choice(lake.safe_moves()) for _ in range(moves)) if wander else lake.shortest_way():
            yield {"messages": [*lake.prompt(system_prompt), {"role": "assistant", "content": move}]}
            lake.move(move)
            if lake.ended:
                break


def _most_moves(size: int) -> int:
    """One detour more than the straight way."""
    return 2 * size
