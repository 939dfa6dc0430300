"""TextArena's games, for one player or more. By default the model plays every seat."""

from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from textarena_games.game import Game, Rules

_HELD_OUT_SEEDS = 1 << 40  # beyond all that are trained on


def load_environment(
    game: str = "TicTacToe-v0",
    players: int = 2,
    game_args: Mapping[str, Any] | None = None,
    opponent: str | Mapping[str, str] = "self",
    eval_opponent: str | Mapping[str, str] | None = None,
    system_prompt: str = "",
    seed: int = 0,
    train: int = 10_000,
    held_out: int = 200,
    *,
    evaluated: bool = False,
) -> Any:
    """An opponent is "self", "random", or a table of an endpoint's `url`, `model` and `api_key`."""
    from textarena_games.environment import GameEnvironment  # not at the top: the trainer imports `demonstrations`

    if not (0 < train < 1 << 30 and 0 <= held_out < 1 << 30):
        raise ValueError("train must be positive, and held_out not negative")
    rules = Rules(game, players, game_args or {}, system_prompt)
    first = Random(seed).randrange(1 << 30)
    seeds = range(first, first + train), range(_HELD_OUT_SEEDS + first, _HELD_OUT_SEEDS + first + held_out)
    # Against itself, the mean reward of a zero-sum game is always 0.
    default = "random" if opponent == "self" and players > 1 and evaluated else opponent
    return GameEnvironment(rules, seeds, (opponent, eval_opponent or default))


def demonstrations(
    game: str = "TicTacToe-v0",
    players: int = 2,
    game_args: Mapping[str, Any] | None = None,
    system_prompt: str = "",
    seed: int = 0,
    count: int = 1000,
) -> Iterator[dict[str, Any]]:
    """Each move of `count` games of legal moves at random, for `sft.function`. They show the rules, not how to win."""
    rules, rng = Rules(game, players, game_args or {}, system_prompt), Random(seed)
    for _ in range(count):
        played = Game(rules, rng.randrange(1 << 30))
        while not played.rewards:
            move = rng.choice(played.legal_moves())
            yield {"messages": [*played.prompt, {"role": "assistant", "content": move}]}
            played.move(move)
