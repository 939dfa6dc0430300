"""Gymnasium's FrozenLake on firm ice, as text."""

import zlib
from collections.abc import Iterator
from random import Random
from typing import Any

from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

MOVES = "LDRU"  # in the order of Gymnasium's actions
_DRAWS_PER_MAP = 100  # before there are taken to be no more


class Lake:
    def __init__(self, rows: list[str]) -> None:
        self._game: Any = FrozenLakeEnv(desc=rows, is_slippery=False)
        self._rows = rows
        self._place = int(self._game.reset()[0])
        self.ended = self.won = False
        self.most_moves = 2 * len(rows)  # one detour more than the straight way

    def picture(self) -> str:
        tiles = list("".join(self._rows).translate(str.maketrans("SF", "..")))
        tiles[self._place], size = "@", len(self._rows)
        return "\n".join("".join(tiles[start : start + size]) for start in range(0, len(tiles), size))

    def prompt(self, system_prompt: str) -> list[dict[str, str]]:
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return [*system, {"role": "user", "content": self.picture()}]

    def move(self, reply: str) -> None:
        """Anything but one of `MOVES` loses the game."""
        if (move := reply.strip()) not in tuple(MOVES):
            self.ended = True
            return
        place, reward, self.ended, _, _ = self._game.step(MOVES.index(move))
        self._place, self.won = int(place), bool(reward)

    def safe_moves(self) -> str:
        """Those that neither end in a hole nor bump into the edge."""
        outcomes = self._game.P[self._place].items()
        return "".join(
            MOVES[action]
            for action, [(_, following, reward, ends)] in outcomes
            if following != self._place and (reward or not ends)
        )

    def shortest_way(self) -> str:
        """By breadth-first search of the game's own table of transitions."""
        ways = {self._place: ""}
        for place in (frontier := [self._place]):
            for action, [(_, following, reward, ends)] in self._game.P[place].items():
                if reward:
                    return ways[place] + MOVES[action]
                if not ends and following not in ways:
                    ways[following] = ways[place] + MOVES[action]
                    frontier.append(following)
        raise ValueError("this lake can't be crossed")


def draw_maps(size: int, count: int, seed: int, held_out: bool) -> Iterator[list[str]]:
    """Up to `count`, all different. Each can be crossed in its `most_moves`. So the best possible reward is 1."""
    rng, seen = Random(seed), set[str]()
    for _ in range(_DRAWS_PER_MAP * count):
        rows = generate_random_map(size, seed=rng.getrandbits(32))
        text = "".join(rows)
        side = zlib.crc32(text.encode()) % 10 == 1  # by its text, so no seed trains on what another holds out
        if side == held_out and text not in seen and len((lake := Lake(rows)).shortest_way()) <= lake.most_moves:
            seen.add(text)
            yield rows
            if len(seen) == count:
                return
