from itertools import combinations

import pytest

from contracts.config.orchestrator import EvalConfig
from contracts.records import Group, Rollout
from contracts.store.evaluations import ranked_rewards
from contracts.store.retention import best_versions
from orchestrator.scheduling.evaluation.statistics import pass_at, summarise

pytestmark = pytest.mark.quick

PAIRS = EvalConfig(rollouts_per_example=2)


def group(*rewards):
    rollouts = [Rollout(reward=each, start_version=3, end_version=3, completion_tokens=5) for each in rewards]
    return Group(group_id=0, env="e", example_id=0, lineage="a", version=3, rollouts=rollouts)


@pytest.mark.parametrize("passed", range(7))
@pytest.mark.parametrize("k", [1, 2, 6])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k, passed):
    subsets = list(combinations([True] * passed + [False] * (6 - passed), k))
    assert pass_at(k, 6, passed) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_figures_of_three_examples():
    result = summarise([group(1, 1), group(1, 0), group(0, 0)], failures=2, config=PAIRS)
    assert result["reward"] == 0.5
    assert result["stderr"] == pytest.approx(0.5 / 3**0.5)
    assert result["pass_at"] == pytest.approx({"1": 1 / 2, "2": 2 / 3})
    assert (result["examples"], result["failures"], result["completion_tokens"]) == (3, 2, 5)


def test_failures_alone_give_no_reward():
    result = summarise([], failures=4, config=PAIRS)
    assert result == {"examples": 0, "failures": 4, "left_out_share": 1, "reward": None, "reward_floor": None}


@pytest.mark.parametrize(("low", "floor"), [(0.5, 2.5 / 6), (-1, -2 / 6)])
def test_a_mean_stands_with_the_share_that_it_leaves_out(low, floor):
    result = summarise([group(1), group(1, low)], failures=1, config=PAIRS)
    assert result["reward"] == (1 + (1 + low) / 2) / 2
    assert (result["left_out_share"], result["reward_floor"]) == pytest.approx((1 / 2, floor))
    assert result["pass_at"]["1"] == 1 / 2


def test_a_version_that_hangs_on_the_hard_examples_is_not_the_best():
    def row(groups, failures):
        figures = summarise(groups, failures, PAIRS)
        return ranked_rewards({"eval": {"e": figures["reward"]}, "eval_env": {"e": figures}})

    assert best_versions(1, {1: row([group(1, 1), group(1, 0)], 0), 2: row([group(1, 1)], 1)}) == [1]
