"""Seats the model and its opponents at a game. Each seat is a role."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from inflight_rl.env import Environment, Episode, LimitError, Policy, Score
from textarena_games.game import Game, Rules

Opponent = str | Mapping[str, str]
_ATTEMPTS = 3


class GameEnvironment(Environment):
    reward_weights = {"outcome": 1.0}

    def __init__(self, rules: Rules, seeds: tuple[range, range], opponents: tuple[Opponent, Opponent]) -> None:
        """`seeds` and `opponents` are those of training, and of evaluations."""
        self._rules, self._seeds, self._opponents = rules, seeds, opponents
        first = Game(rules, seeds[0][0])
        for opponent in opponents:
            _check(opponent, first, rules.players)

    def examples(self, held_out: bool) -> list[dict[str, int]]:
        """`seat` is the model's, unless it plays them all."""
        return [{"seed": seed, "seat": seed % self._rules.players} for seed in self._seeds[held_out]]

    async def rollout(self, example: Mapping[str, Any], policy: Policy) -> Episode:
        for _ in range(_ATTEMPTS):
            game = await self._play(example, policy)
            if policy.players or policy.cut_short:
                return Episode(policy.transcript, game)
        raise ValueError(f"the opponent ended {_ATTEMPTS} games before the model could move. Check its replies")

    async def _play(self, example: Mapping[str, Any], policy: Policy) -> Game:
        game, opponent = Game(self._rules, example["seed"]), self._opponents[policy.evaluation]
        rng = Random(f"{example['seed']} {policy.index}")
        while not game.rewards:
            is_ours = opponent == "self" or game.player == example["seat"]
            if opponent == "random" and not is_ours:
                game.move(rng.choice(game.legal_moves()))
                continue
            endpoint: Mapping[str, Any] = {} if is_ours or isinstance(opponent, str) else opponent
            player = policy.role(_role(game.player), **endpoint) if self._rules.players > 1 else policy
            try:
                game.move((await player.chat(game.prompt)).content)
            except LimitError:
                game.forfeit()
        return game

    async def score(self, example: Mapping[str, Any], episodes: Sequence[Episode]) -> list[Score | dict[str, Score]]:
        games: list[Game] = [episode.state for episode in episodes]
        if self._rules.players == 1:
            return [_score(game, 0) for game in games]
        return [{_role(seat): _score(game, seat) for seat in game.rewards} for game in games]


def _role(seat: int) -> str:
    return f"player_{seat}"


def _score(game: Game, seat: int) -> Score:
    reward = game.rewards[seat]
    others = [each for other, each in game.rewards.items() if other != seat]
    result = {"won": reward > max(others), "lost": reward < max(others)} if others else {}
    return Score(reward, {"outcome": reward, "forfeited": game.forfeited == seat, **result})


def _check(opponent: Opponent, game: Game, players: int) -> None:
    if opponent != "self" and players == 1:
        raise ValueError("a game for one player has no opponent. Remove it")
    if opponent == "random":
        game.legal_moves()
    elif opponent != "self" and (isinstance(opponent, str) or opponent.keys() - {"api_key"} != {"url", "model"}):
        raise ValueError('an opponent is "self", "random", or a table of url, model and, if it needs one, api_key')
