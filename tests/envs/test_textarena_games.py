import asyncio
import re

import pytest

from orchestrator.worker.envs import discovery
from testkit.workers import Table

pytestmark = [pytest.mark.anyio, pytest.mark.quick]


def table(folder, script, evaluated=False, keys={}, **args):  # noqa: B006
    env = discovery.load("textarena_games", {"train": 12, **args}, evaluated)
    return Table(folder, env, lambda request: script(request["messages"][-1]["content"]), **keys)


def first_free(seen):
    return re.findall(r"Available Moves: '(\[\d\])'", seen)[-1]


def outcomes(rollouts):
    return {each.role: (each.reward, each.calls) for each in rollouts}


async def test_the_model_plays_both_seats(tmp_path):
    rollouts = await table(tmp_path, first_free).rollouts()  # 0 to 6 in turn, and 2, 4 and 6 are a diagonal
    assert outcomes(rollouts) == {"player_0": (1, 4), "player_1": (-1, 3)}
    assert rollouts[1].components == {"outcome": -1, "forfeited": 0, "won": 0, "lost": 1}


async def test_an_evaluation_seats_it_against_random_moves_in_each_seat(tmp_path):
    played = table(tmp_path, first_free, evaluated=True)
    groups = [await played.rollouts(example, size=12, evaluation=True) for example in (0, 1)]
    assert sorted({each.role for each in group}.pop() for group in groups) == ["player_0", "player_1"]
    assert all(len(group) == 12 and len({each.reward for each in group}) > 1 for group in groups)


async def test_invalid_moves_and_running_out_of_turns_forfeit(tmp_path):
    invalid = await table(tmp_path, lambda seen: first_free(seen) if "You are Player 0" in seen else "pass").rollouts()
    assert outcomes(invalid) == {"player_0": (1, 1), "player_1": (-1, 2)}
    assert [each.components["forfeited"] for each in invalid] == [0, 1]
    cut = await table(tmp_path, first_free, keys={"max_turns": 2}).rollouts()
    assert outcomes(cut) == {"player_0": (-1, 2), "player_1": (1, 2)}


async def test_games_that_run_at_once_are_dealt_as_if_each_were_alone(tmp_path):
    async def cards(example):
        played = table(tmp_path, lambda seen: "check", game="KuhnPoker-v0")
        await played.rollouts(example)
        return played.body.transcripts

    assert await asyncio.gather(*map(cards, range(4))) == [await cards(example) for example in range(4)]


async def test_a_game_for_one_has_no_roles(tmp_path):
    guesses = iter(range(1, 21))
    played = table(
        tmp_path, lambda seen: str(next(guesses)), game="GuessTheNumber-v0", players=1, game_args={"max_turns": 20}
    )
    (rollout,) = await played.rollouts()
    assert (rollout.role, rollout.reward) == (None, 1)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"game": "TicTacTo"}, "closest are TicTacToe-v0"),
        ({"players": 3}, "not for players = 3"),
        ({"game": "TicTacToe-v0-raw"}, "without -raw"),
        ({"opponent": {"url": "http://host/v1"}}, "table of url, model"),
        ({"game": "ConnectFour-v0", "opponent": "random"}, "does not list its legal moves"),
    ],
)
def test_a_wrong_argument_is_named(args, cause):
    with pytest.raises(ValueError, match=cause):
        discovery.load("textarena_games", args)


def test_demonstrations_are_legal_moves_of_both_seats():
    from textarena_games import demonstrations

    rows = [[message["content"] for message in row["messages"]] for row in demonstrations(count=5)]
    assert all(f"'{move}'" in seen.rpartition("Available Moves")[2] for seen, move in rows)
    assert {re.search(r"You are Player (\d)", seen)[1] for seen, _ in rows} == {"0", "1"}
