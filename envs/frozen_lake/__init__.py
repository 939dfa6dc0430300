"""A game: cross Gymnasium's FrozenLake on a random map, one move a turn. The reward is 1 at the goal."""

from collections.abc import Iterator
from itertools import cycle, islice
from random import Random
from typing import Any

from frozen_lake.lake import Lake, draw_maps

SYSTEM_PROMPT = "You are @ on a frozen lake. Reach G, and avoid the holes H. Reply with one move: L, D, R or U."


def load_environment(
    size: int | list[int] = 4, seed: int = 0, train: int = 1000, held_out: int = 100, system_prompt: str = SYSTEM_PROMPT
) -> Any:
    from frozen_lake.game import build_environment  # not at the top, since the trainer imports `demonstrations`

    sizes = size if isinstance(size, list) else [size]
    if not sizes or not all(3 <= each <= 16 for each in sizes) or train < 1 or held_out < 0:
        raise ValueError("size must be from 3 to 16, train positive, and held_out not negative")
    return build_environment(_maps(size, train, seed, False), _maps(size, held_out, seed, True), system_prompt)


def demonstrations(
    size: int | list[int] = 4,
    seed: int = 0,
    count: int = 1000,
    system_prompt: str = SYSTEM_PROMPT,
    wander: bool = False,
) -> Iterator[dict[str, Any]]:
    """Each move of the shortest ways across `count` maps, for `sft.function`. None is a map that any seed holds out.

    With `wander`, the moves are safe ones at random, which show the rules and not the goal.
    """
    rng = Random(seed)
    for lake in map(Lake, _maps(size, count, seed, False)):
        for move in (rng.choice(lake.safe_moves()) for _ in range(lake.most_moves)) if wander else lake.shortest_way():
            yield {"messages": [*lake.prompt(system_prompt), {"role": "assistant", "content": move}]}
            lake.move(move)
            if lake.ended:
                break


def _maps(size: int | list[int], count: int, seed: int, held_out: bool) -> list[list[str]]:
    """Several sizes take turns, and one that has too few maps repeats them."""
    if isinstance(size, list):
        pools = [cycle(draw_maps(each, -(-count // len(size)), seed, held_out)) for each in size]
        return [next(pool) for pool in islice(cycle(pools), count)]
    if len(maps := list(draw_maps(size, count, seed, held_out))) < count:
        raise ValueError(f"only {len(maps)} different maps of size {size} were found. Ask for fewer, or raise size")
    return maps
