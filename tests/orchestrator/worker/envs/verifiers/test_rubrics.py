"""Real verifiers rubrics. Each failure here is one that verifiers itself would score 0."""

import math
import signal
from concurrent.futures import Future
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import verifiers as vf
from datasets import Dataset
from verifiers.legacy.rubrics import math_rubric

from orchestrator.worker.envs.verifiers.adapter import VerifiersEnvironment

pytestmark = [pytest.mark.anyio, pytest.mark.quick]


def scored_by(rubric, answer="a"):
    rows = Dataset.from_list([{"question": "?", "answer": answer}])
    return VerifiersEnvironment(vf.SingleTurnEnv(dataset=rows, rubric=rubric))


def constant(value, **_):
    return value


async def test_a_group_of_rubrics_gives_every_component_and_their_weighted_sum(table):
    async def length(completion):
        return len(completion[0]["content"])

    first = vf.Rubric([length, partial(constant, 3), partial(constant, 5)], [0.5, 2, 0])
    second = vf.Rubric([lambda: 7, lambda: math.nan], [-1, 0])
    played = table(scored_by(vf.RubricGroup([first, second])), ["four"])
    rollout = await played.rollout()
    assert rollout.components == {"length": 4, "constant": 3, "constant_2": 5, "<lambda>": 7, "num_turns": 1}
    assert rollout.reward == 0.5 * 4 + 2 * 3 - 7
    assert played.scored.reward_weights == {"length": 0.5, "constant": 2, "<lambda>": -1}


async def test_a_group_function_sees_exactly_its_group_once(table):
    seen, replies = [], map(str, count())

    def rank(completions) -> list[float]:
        seen.append([completion[0]["content"] for completion in completions])
        return [float(text) for text in seen[-1]]

    played = table(scored_by(vf.Rubric([rank])), lambda _: next(replies))
    for group in (["0", "1", "2"], ["3", "4", "5"]):
        assert [str(int(rollout.reward)) for rollout in await played.rollouts(size=3)] == group == seen.pop()
        assert [played.body.messages(index)[-1]["content"] for index in range(3)] == group
    assert not seen


async def test_a_rubric_that_overrides_group_scoring_gets_the_group(table):
    class Counting(vf.Rubric):
        async def score_group(self, states):
            for state in states:
                state["reward"], state["metrics"] = len(states), {}

    assert [rollout.reward for rollout in await table(scored_by(Counting())).rollouts(size=3)] == [3] * 3


async def _raises():
    raise KeyError("async")


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (_raises, "KeyError"),
        (lambda: math.nan, "returned nan"),
        (lambda: None, "returned None"),
        (lambda missing: 1, "missing"),
        (lambda completions: 1 / 0, "ZeroDivisionError"),
        (lambda completions: [1.0], "1 scores"),
        (lambda completions: [1.0, math.inf], "returned inf"),
        (lambda completions: 1.0, "not a list of 2"),
    ],
)
async def test_a_reward_that_goes_wrong_is_a_failure(table, reward, cause):
    failure = await table(scored_by(vf.Rubric([lambda: 1.0, reward]))).failure(size=2)
    assert (failure.indices, cause in failure.summary) == ([0, 1], True), failure.summary


async def test_a_grader_that_times_itself_out_with_an_alarm(table):
    def expire(*_):
        raise TimeoutError

    def grader():
        previous = signal.signal(signal.SIGVTALRM, expire)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        try:
            while True:
                pass
        except TimeoutError:
            return 0.5
        finally:
            signal.signal(signal.SIGVTALRM, previous)

    assert [rollout.reward for rollout in await table(scored_by(vf.Rubric([grader]))).rollouts(size=3)] == [0.5] * 3


def judged(replies):
    async def create(**_):
        if isinstance(reply := next(replies), Exception):
            raise reply
        return SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=reply))])

    async def verdict(judge, prompt, completion, answer, state):
        return {"yes": 1.0, "no": 0.0}[await judge(prompt, completion, answer, state)]

    rubric = vf.JudgeRubric(
        judge_client=SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
    )
    rubric.add_reward_func(verdict)
    return scored_by(rubric)


async def test_a_judge_is_asked_again_without_generating_again_and_its_replies_are_kept(table):
    played = table(judged(iter([ConnectionError("down"), "maybe", "yes"])), max_retries=2)
    rollout = await played.rollout()
    assert (rollout.reward, rollout.components) == (1.0, {"verdict": 1.0, "num_turns": 1.0})
    assert (len(played.servers.requests), len(played.retries)) == (1, 2)
    assert [row["notes"] for row in played.kept("failures")] == [[], ["maybe"]]
    assert [(row["reward"], row["notes"]) for row in played.kept("judges")] == [(1.0, ["maybe", "yes"])]


async def test_math_rubric_grades_whole_values_and_its_hidden_zeros_are_failures(table, monkeypatch):
    rubric = math_rubric.MathRubric()
    played = table(scored_by(rubric, answer="1.6 \\times 10^{-19}"), lambda _: reply)
    rewards = {
        "\\boxed{16 \\cdot 10^{-20}}": 1,
        "\\boxed{2^4 \\cdot 10^{-20}}": 1,
        "\\boxed{9.1 \\times 10^{-31}}": 0,
        "\\boxed{1} or \\boxed{1.6e-19}": 0,
        "\\boxed{\\frac{}}": 0,
        "1.6e-19": 0,
    }
    for reply, reward in rewards.items():
        assert (await played.rollout()).reward == reward, reply
    rubric.timeout_seconds, reply = 0.3, "\\boxed{9^{9^{9^9}}}"
    assert (await played.rollout()).reward == 0

    killed = Future()
    killed.set_exception(ChildProcessError("it was killed"))
    for grading, cause in [(lambda *_, **__: killed, "it was killed"), (lambda *_, **__: Future(), "outlasted")]:
        monkeypatch.setattr("inflight_grading.bounded.verdict", grading)
        assert cause in (await played.failure()).summary
        rubric.HARD_TIMEOUT_SECONDS = 0.05
    await played.env.close()


async def test_a_rubric_that_changes_while_it_runs_is_scored_as_it_then_is(table):
    rubric = vf.Rubric([partial(constant, 1)])
    played = table(scored_by(rubric))
    assert (await played.rollout()).reward == 1
    rubric.weights[0] = 3
    assert ((await played.rollout()).reward, played.scored.reward_weights) == (3, {"constant": 3})
    rubric.add_reward_func(lambda completions: [len(completions)] * len(completions))
    assert [rollout.reward for rollout in await played.rollouts(size=2)] == [5, 5]
    rubric.add_reward_func(lambda: 1 / 0)
    assert "ZeroDivisionError" in (await played.failure()).summary
