from collections import Counter

import pytest
from frozen_lake import demonstrations
from frozen_lake.lake import Lake

from orchestrator.worker.envs import discovery
from tests.envs.support import play, question


@pytest.mark.quick
def test_the_shortest_way_goes_round_the_holes():
    lake = Lake(["SHFFF", "FHFHF", "FFFHF", "HHHHF", "FFFFG"])
    assert lake.shortest_way() == "DDRRUURRDDDD"
    lake.move("D\n")
    assert lake.picture() == ".H...\n@H.H.\n...H.\nHHHH.\n....G"


@pytest.mark.anyio
async def test_only_reaching_the_goal_in_time_is_rewarded():
    env = discovery.load("frozen_lake", {"train": 20, "held_out": 5})
    for example in env.examples(False):
        way = example["answer"]
        tries = [way, f"UU{way}"[-8:], f"UUU{way}", [*way[:-1], "DR"], [*way[:-1], ""], "R", "D"]
        assert [(await play(env, example, *moves)).reward for moves in tries] == [1, 1, 0, 0, 0, 0, 0]


@pytest.mark.anyio
async def test_demonstrations_are_the_calls_of_won_games():
    env, calls = discovery.load("frozen_lake", {"train": 5, "held_out": 100}), []

    def saying(move):
        def reply(messages):
            calls.append([{key: each[key] for key in ("role", "content")} for each in messages])
            calls[-1].append({"role": "assistant", "content": move})
            return move

        return reply

    for example in env.examples(False):
        await play(env, example, *map(saying, example["answer"]))
    assert calls == [row["messages"] for row in demonstrations(count=5)]
    maps = {row["messages"][1]["content"] for row in demonstrations(count=300, seed=1)}
    assert not maps & set(map(question, env.examples(True)))


@pytest.mark.quick
def test_a_wanderer_takes_every_safe_move_and_no_other():
    taken = Counter()
    for row in demonstrations(count=200, system_prompt="", wander=True):
        picture, move = (message["content"] for message in row["messages"])
        tiles = {(y, x): tile for y, line in enumerate(picture.split()) for x, tile in enumerate(line)}
        [(y, x)] = (place for place, tile in tiles.items() if tile == "@")
        beside = {"L": (y, x - 1), "D": (y + 1, x), "R": (y, x + 1), "U": (y - 1, x)}
        safe = [each for each, place in beside.items() if tiles.get(place) in (".", "G")]
        assert move in safe
        taken.update([move] * (len(safe) == 4))
    assert len(taken) == 4
    assert max(taken.values()) < 2 * min(taken.values())


@pytest.mark.anyio
async def test_several_sizes_are_levels_with_their_own_limits_on_moves():
    env = discovery.load("frozen_lake", {"size": [3, 5], "train": 120, "held_out": 20})
    examples = list(env.examples(False))
    assert [(each["difficulty"], len(question(each).split())) for each in examples] == [(3, 3), (5, 5)] * 60
    assert not set(map(question, examples)) & set(map(question, env.examples(True)))
    for example in examples[:2]:
        spare = 2 * example["difficulty"] - len(example["answer"])
        tries = ["U" * count + example["answer"] for count in (spare, spare + 1)]
        assert [(await play(env, example, *moves)).reward for moves in tries] == [1, 0]
