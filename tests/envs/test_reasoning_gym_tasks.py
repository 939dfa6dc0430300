import math
import re
import sys

import pytest

from orchestrator.worker.envs import discovery
from tests.envs.support import ScriptedPolicy, play, question

with_the_extra = pytest.mark.usefixtures("reasoning_gym")


def load(**args):
    return discovery.load("reasoning_gym_tasks", {"train": 10, "held_out": 2, **args})


@with_the_extra
@pytest.mark.anyio
async def test_a_task_takes_its_settings_and_grades_the_tagged_answer():
    env = load(tasks={"gcd": {"min_numbers": 3, "max_numbers": 3}})
    for example in env.examples(False):
        numbers = list(map(int, re.findall(r"\d+", question(example))))
        tagged = f"<answer>{math.gcd(*numbers)}</answer>"
        replies = [f"<think>Hm.</think> {tagged}", f"<think>{tagged}", str(math.gcd(*numbers)), "<answer>x</answer>"]
        assert len(numbers) == 3
        assert [(await play(env, example, reply)).reward for reply in replies] == [1, 0, 0, 0]
        for hedge in (f"<answer>0</answer> or {tagged}", f"{tagged} or 0", f"<answer>0</answer>{tagged}"):
            assert (await play(env, example, hedge)).reward == 0


@with_the_extra
@pytest.mark.anyio
async def test_each_default_task_accepts_its_own_answer_and_scores_what_it_cannot_parse_0():
    env = load(train=18)
    for example in env.examples(False):
        assert (await play(env, example, f"<answer>{example['answer']}</answer>")).reward == 1
        assert (await play(env, example, "<answer>2 x two</answer>")).reward == 0


@with_the_extra
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"tasks": "leg_countin"}, "leg_counting"),
        ({"tasks": ["countdown"]}, "countdown.*Python"),
        ({"tasks": ["spiral_matrix"]}, "spiral_matrix.*Python"),
        ({"tasks": {"gcd": {"min_value": 1, "max_value": 2}}}, "Lower train and held_out"),
        ({"tasks": "gcd", "levels": {"gcd": {"min_value": [1], "max_value": [5, 6]}}}, "lists of one length"),
        ({"tasks": "gcd", "levels": {"lcm": {"max_value": [5, 6]}}}, "lcm, which is not among the tasks"),
        ({"tasks": {"gcd": {"max_value": 9}}, "levels": 2}, "the levels of gcd set its max_value"),
    ],
)
def test_refusals(args, message):
    with pytest.raises(ValueError, match=message):
        load(**args)


@pytest.mark.quick
def test_a_missing_extra_gives_the_install_command(monkeypatch):
    for name in ("reasoning_gym_tasks", "reasoning_gym_tasks.puzzles", "reasoning_gym_tasks.levels"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    with pytest.raises(ImportError) as raised:
        load()
    assert "uv sync --inexact --extra reasoning-gym" in discovery.explain(raised.value)


@with_the_extra
@pytest.mark.anyio
@pytest.mark.parametrize("calculator", [False, True])
async def test_demonstrations_are_the_transcripts_of_rollouts_with_full_marks(calculator):
    from reasoning_gym_tasks import demonstrations

    tasks = {"chain_sum": {"allow_negation": True}}
    env = load(tasks=tasks, calculator_calls=int(calculator), held_out=0)
    for example, row in zip(env.examples(False), demonstrations(tasks, count=10, calculator=calculator), strict=True):
        said = [each for each in row["messages"] if each["role"] == "assistant"]
        replies = [each.get("content") or [tuple(each["tool_calls"][0]["function"].values())] for each in said]
        episode = await env.rollout(example, policy := ScriptedPolicy(replies))
        assert (await env.score(example, [episode]))[0].reward == 1
        assert [each.get("content") or "" for each in policy.transcript] == [
            each.get("content", "") for each in row["messages"]
        ]
        assert list(policy.offered or ()) == row["tools"]
        assert calculator or int(replies[0].split()[-2]) == int(example["answer"])


@with_the_extra
def test_a_share_of_the_demonstrations_call_the_calculator_and_all_offer_it():
    from reasoning_gym_tasks import demonstrations

    rows = list(demonstrations("products", count=400, calculator=0.25))
    assert all(row["tools"] for row in rows)
    assert 75 < sum(row["messages"][-2]["role"] == "tool" for row in rows) < 125
    with pytest.raises(ValueError, match="from 0 to 1"):
        next(demonstrations(calculator=25))


@with_the_extra
def test_the_calculator_does_arithmetic_and_nothing_else():
    from reasoning_gym_tasks.calculator import calculate

    assert list(map(calculate, ["12 * -(3 + 4)", " 0.1 + 0.2", "1e30 / 1e29"])) == ["-84", "3/10", "10"]
    for refused in ["9 ** 9 ** 9", "print(1)", "1 / 0", "1e999", "'a' * 3", "(" * 300, "", 5]:
        assert calculate(refused).startswith("Error"), refused


@with_the_extra
@pytest.mark.anyio
async def test_levels_are_the_users_or_reasoning_gyms_own():
    env = load(tasks="gcd", levels={"gcd": {"min_numbers": [2, 5], "max_numbers": [2, 5]}})
    sizes = {(each["difficulty"], len(re.findall(r"\d+", question(each)))) for each in env.examples(False)}
    assert sizes == {(1, 2), (2, 5)}
    env = load(levels=3, train=54)
    lengths = dict.fromkeys((1, 2, 3), 0)
    for example in env.examples(False):
        assert (await play(env, example, f"<answer>{example['answer']}</answer>")).reward == 1
        lengths[example["difficulty"]] = max(lengths[example["difficulty"]], len(question(example)))
    assert lengths[1] < lengths[2] < lengths[3]
