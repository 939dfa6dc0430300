"""One game of TextArena."""

import difflib
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

_LISTED_MOVES = re.compile(r"(?im)\b(?:available|valid|legal) (?:moves|actions)\b[^:\n]*:(.*)$")
_MOVE = re.compile(r"\[[^\[\]]+\]")


@dataclass(frozen=True)
class Rules:
    name: str
    players: int
    game_args: Mapping[str, Any]
    system_prompt: str = ""

    def __post_init__(self) -> None:
        if self.name not in ENV_REGISTRY:
            close = difflib.get_close_matches(self.name, ENV_REGISTRY, n=3, cutoff=0)
            raise ValueError(f"TextArena has no game {self.name!r}. The closest are {', '.join(close)}")


class Game:
    """`player` is to move, and `prompt` is what it sees. `rewards` is empty until the game is over."""

    def __init__(self, rules: Rules, seed: int) -> None:
        self.rewards: dict[int, float] = {}
        self.forfeited: int | None = None
        self._rules, self._random = rules, random.Random(seed).getstate()
        with self._own_chance():
            self.env = textarena.make(rules.name, **rules.game_args)
            try:
                self.env.reset(num_players=rules.players, seed=seed)
            except AssertionError as error:
                raise ValueError(f"{rules.name} is not for players = {rules.players}: {error}") from None
            self._observe()

    def legal_moves(self) -> list[str]:
        lists = _LISTED_MOVES.findall(self.prompt[-1]["content"])
        if not (lists and (moves := _MOVE.findall(lists[-1]))):
            raise ValueError(
                f"{self._rules.name} does not list its legal moves, so none can be drawn at random. "
                "Give eval_opponent or opponent the url and model of an endpoint"
            )
        return moves

    def move(self, action: str) -> None:
        with self._own_chance():
            if not self.env.step(action)[0]:
                self._observe()
                return
            rewards, outcome = self.env.close()
        if not rewards:
            raise ValueError(f"{self._rules.name} ended with no reward")
        self.rewards = dict(rewards)
        self.forfeited = self.player if outcome[self.player]["invalid_move"] else None

    def forfeit(self) -> None:
        """The player who is to move loses, and the others share the win."""
        self.forfeited, players = self.player, self._rules.players
        self.rewards = {each: -1 if each == self.player else 1 / (players - 1) for each in range(players)}

    def _observe(self) -> None:
        player, seen = self.env.get_observation()
        if not isinstance(seen, str):
            raise ValueError(f"{self._rules.name} shows no text. Name the game without -raw")
        system = [{"role": "system", "content": self._rules.system_prompt}] if self._rules.system_prompt else []
        self.player: int = player
        self.prompt = [*system, {"role": "user", "content": seen.strip()}]

    @contextmanager
    def _own_chance(self) -> Iterator[None]:
        """TextArena seeds and draws from the process's one generator, which all running games would share."""
        others = random.getstate()
        random.setstate(self._random)
        try:
            yield
        finally:
            self._random = random.getstate()
            random.setstate(others)
