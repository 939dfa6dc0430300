import re

import pytest

from orchestrator.worker.envs import discovery
from tests.envs.support import ScriptedPolicy, play, question

pytestmark = [pytest.mark.anyio, pytest.mark.quick]
SMALL = {"train": 20, "held_out": 5}


async def test_the_larger_number_wins_and_naming_both_does_not():
    env = discovery.load("larger-number", SMALL)
    for example in env.examples(False):
        low, high = sorted(map(int, re.findall(r"\d+", question(example))))
        rewards = [(await play(env, example, reply)).reward for reply in (f"{high}.", f"{low}", f"{high} {low}")]
        assert rewards == [1, 0, 0]


@pytest.mark.parametrize(
    ("replies", "rewards"),
    [
        (["{}", "{} it is", "no", "no"], [1, 2 / 3, 1 / 6, 1 / 6]),
        (["{}.", "{}", "it is {}"], [3 / 4, 3 / 4, 0]),
        (["no", "", "nothing"], [1 / 2, 1 / 2, 1 / 2]),
        (["{}"], [1 / 2]),
    ],
)
async def test_a_duel_pays_the_share_of_rivals_beaten(replies, rewards):
    env = discovery.load("last-word-duel", SMALL)
    example = env.examples(False)[0]
    last = question(example).split()[-1]
    episodes = [await env.rollout(example, ScriptedPolicy([reply.format(last)])) for reply in replies]
    scores = await env.score(example, episodes)
    assert env.needs_group(example)
    assert [score.reward for score in scores] == pytest.approx(rewards)
    assert [score.components["correct"] for score in scores] == [reply in ("{}", "{}.") for reply in replies]


async def test_recall_pays_for_each_turn_answered():
    env = discovery.load("word-recall", {**SMALL, "turns": 3})
    example = env.examples(False)[0]
    owned = dict(re.findall(r"(\w+) has a (\w+)", question(example)))

    def recall(messages):
        return owned[re.search(r"What does (\w+) have", messages[-1]["content"])[1]]

    assert (await play(env, example, recall)).reward == 1
    assert (await play(env, example, recall, "nothing", recall)).reward == pytest.approx(2 / 3)
