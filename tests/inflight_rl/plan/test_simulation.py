"""With constant durations, the right figures can be worked out by hand."""

from dataclasses import replace

import pytest

from inflight_rl.plan.advice import Adviser
from inflight_rl.plan.scenario import Cores
from inflight_rl.plan.simulation import simulate
from inflight_rl.plan.trace import summarize
from inflight_rl.plan.workloads import Workload


def scenario(env=None, **keys):
    """By default 20 synchronous steps, of 8 rollouts that take 6 s and 4 s of training."""
    defaults = {"steps": 20, "batch_size": 8, "rollouts_per_example": 2, "max_staleness": 0, "train_step_s": 4}
    return Workload.model_validate({**defaults, "env": [{"median_s": 6, **(env or {})}], **keys}).scenario("test", 0)


@pytest.mark.parametrize(
    ("keys", "step_s", "limit"),
    [
        ({}, 6 + 4, "staleness"),
        ({"reload_s": 1}, 6 + 4 + 19 / 20, "staleness"),
        ({"env": {"score_s": 2}}, 6 + 2 + 4, "staleness"),
        ({"max_staleness": 1, "max_inflight_rollouts": 16}, (6 + 4) / 2 + 4 / 20, "staleness"),
        ({"max_staleness": 3}, 6 + 4 / 20, "slots"),
        ({"max_staleness": 3, "max_inflight_rollouts": 1}, 48 + 4 / 20, "slots"),
        ({"max_staleness": 3, "train_step_s": 50}, 50 + 6 / 20, "trainer"),
        ({"max_staleness": 3, "env": {"max_inflight_rollouts": 2}}, 24 + 4 / 20, "env_limit"),
        ({"max_staleness": 3, "env": {"max_rollouts_per_s": 0.25}}, (159 * 4 + 6 + 4) / 20, "env_limit"),
        ({"saturates_at": 7}, 6 * 2 + 4, "staleness"),
        ({"saturates_at": 7, "env": {"generation_share": 0.5}}, 3 * 2 + 3 + 4, "staleness"),
        ({"saturates_at": 1, "max_staleness": 3}, 48 + 4 / 20, "servers"),
        ({"max_inflight_rollouts": 4}, 6 + 6 + 4, "slots"),
        ({"max_inflight_rollouts": 4, "min_chunk_groups": 1}, 6 + 6 + 2, "slots"),
        ({"eval": {"interval": 5, "num_examples": 8}}, 6 + 4 + 3 * 6 / 20, "staleness"),
    ],
)
def test_step_time_and_limit(keys, step_s, limit):
    outcome = Adviser(scenario(**keys)).predict()
    assert (outcome.seconds_per_step, outcome.limit) == (pytest.approx(step_s), limit)


def test_a_schedule_is_planned_with_the_mix_of_each_step():
    weights = {6: [[5, 1], [6, 0]], 2: [[5, 0], [6, 1]], 99: 0}
    envs = [{"median_s": seconds, "weight": weight} for seconds, weight in weights.items()]
    workload = Workload(steps=20, batch_size=8, max_staleness=0, train_step_s=4, env=envs)
    outcome = Adviser(workload.scenario("test", 0)).predict()
    assert (outcome.seconds_per_step, outcome.mix_error) == (pytest.approx((5 * 6 + 15 * 2) / 20 + 4), 0)


def test_an_evaluation_holds_back_updates_only_if_it_holds_its_version():
    def step_s(hold):
        evaluations = {"interval": 10, "num_examples": 1, "rollout_s": 90, "hold_version": hold}
        return Adviser(scenario(eval=evaluations, max_inflight_rollouts=10)).predict().seconds_per_step

    assert step_s(False) == pytest.approx(10)
    assert step_s(True) == pytest.approx(10 + 2 * 80 / 20)


def test_overlap_gains_nothing_on_one_core():
    one_core = replace(scenario(max_staleness=3), cores=Cores(1, 1, 1))
    assert summarize(one_core, simulate(one_core)).seconds_per_step == pytest.approx(6 + 4)


def test_eviction_is_faster_under_a_tight_bound_but_wastes_work_and_favours_short_rollouts():
    env = {"sigma_example": 0.8, "sigma_rollout": 0.3}
    outcomes = Adviser(scenario(env, steps=100, max_staleness=1, max_inflight_rollouts=32)).policies()
    ours, evicting = outcomes["reserve"], outcomes["oversample"]
    assert (ours.wasted, ours.length_bias) == (0, 0)
    assert evicting.seconds_per_step < ours.seconds_per_step < outcomes["synchronous"].seconds_per_step
    assert evicting.wasted > 0.2
    assert evicting.length_bias < -0.1


def test_the_recommendation_is_just_enough_to_keep_the_trainer_busy():
    advice = Adviser(scenario({"median_s": 10}, steps=60, max_inflight_rollouts=200, train_step_s=5)).recommend()
    assert advice.max_staleness == 2  # three steps must last as long as a rollout and a step
    assert 16 <= advice.max_inflight_rollouts <= 18  # 80 s of rollouts in every 5 s
