"""What a training rollout that times out costs, and what the policy is told of it."""

import asyncio

import pytest

from inflight_rl.env import Env
from orchestrator.worker.envs.interface import DeadlineError
from testkit.workers import Table, collect_step
from tests.orchestrator.worker.test_failures import counts, faulty, rewards


def test_a_reply_that_leads_to_a_timeout_again_is_trained_on_with_a_penalty(sleeper, tmp_path):
    step = collect_step(tmp_path, sleeper, [faulty("late", times=2)], max_retries=0)
    assert (rewards(step), step.metrics["timeout_penalties"]) == ([0] * 4 + [1] * 4, 4)
    assert counts(step) == {"timeouts": 8}
    assert sleeper.state()["calls"] == 8
    penalized = [each for encoded in step.groups for each in encoded.group.rollouts if each.timed_out]
    assert [(each.reward, each.calls, each.truncated) for each in penalized] == [(0, 1, True)] * 4


@pytest.mark.parametrize(("rule", "calls"), [("penalize", 8), ("resample", 12)])
def test_a_timeout_by_chance_is_not_penalized(sleeper, tmp_path, rule, calls):
    step = collect_step(tmp_path, sleeper, [{**faulty("late", times=1), "on_timeout": rule}])
    assert (rewards(step), counts(step), step.metrics["timeout_penalties"]) == ([1] * 8, {"timeouts": 4}, 0)
    assert sleeper.state()["calls"] == calls


def test_an_example_that_always_hangs_costs_its_group_one_timeout_and_then_rests(sleeper, tmp_path):
    step = collect_step(tmp_path, sleeper, [faulty("hanging")], batch_size=32, max_inflight_rollouts=2)
    assert step.metrics["timeouts"] == 2 * step.metrics["replaced"] > 0
    assert step.metrics["env"]["tests.orchestrator.worker.faulty"]["pool_failing"] == 1
    assert rewards(step) == [1] * 32


def grading(tmp_path, replies, **keys):
    async def grade(reply):
        if reply == "endless":
            raise DeadlineError("the grader did not end")
        await asyncio.sleep(0)
        return float(reply)

    replies = iter(replies)
    return Table(tmp_path, Env(["0"], rewards=grade), lambda _: next(replies), **keys)


@pytest.mark.anyio
@pytest.mark.parametrize(("other", "penalty"), [(1, 0), (-3, -3)])
async def test_a_reply_that_sends_its_grader_into_endless_work_is_never_the_best(tmp_path, other, penalty):
    rollouts = await grading(tmp_path, [str(other), "endless"]).rollouts(size=2)
    assert [(each.reward, each.timed_out) for each in rollouts] == [(other, False), (penalty, True)]


@pytest.mark.anyio
@pytest.mark.parametrize(("replies", "rule"), [(["endless", "endless"], "penalize"), (["1", "endless"], "resample")])
async def test_a_grader_that_answers_nobody_gives_no_penalty_and_nor_does_resampling(tmp_path, replies, rule):
    failure = await grading(tmp_path, replies, on_timeout=rule).failure(size=2)
    assert (failure.kind, len(failure.indices), failure.kept) == ("timeout", replies.count("endless"), True)


@pytest.mark.anyio
async def test_an_evaluation_leaves_out_a_rollout_whose_grader_is_late(tmp_path):
    table = grading(tmp_path, ["1", "endless"])
    assert [each.reward for each in await table.rollouts(size=2, evaluation=True)] == [1]
    assert len(table.scored.left_out) == 1
