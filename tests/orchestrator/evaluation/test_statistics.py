from itertools import combinations

import pytest

from contracts.records import Group, Rollout
from orchestrator.evaluation.statistics import pass_at, summarise


def group(*rewards):
    rollouts = [Rollout(reward=each, start_version=3, end_version=3, completion_tokens=5) for each in rewards]
    return Group(group_id=0, env="e", example_id=0, lineage="a", version=3, rollouts=rollouts)


@pytest.mark.parametrize("passed", range(7))
@pytest.mark.parametrize("k", [1, 2, 6])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k, passed):
    subsets = list(combinations([True] * passed + [False] * (6 - passed), k))
    assert pass_at(k, 6, passed) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_figures_of_three_examples():
    result = summarise([group(1, 1), group(1, 0), group(0, 0)], failures=2, pass_reward=1.0)
    assert result["reward"] == 0.5
    assert result["stderr"] == pytest.approx(0.5 / 3**0.5)
    assert result["pass_at"] == pytest.approx({"1": 1 / 2, "2": 2 / 3})
    assert (result["examples"], result["failures"], result["completion_tokens"]) == (3, 2, 5)


def test_failures_alone_give_no_reward():
    assert summarise([], failures=4, pass_reward=1.0) == {"examples": 0, "failures": 4, "reward": None}
