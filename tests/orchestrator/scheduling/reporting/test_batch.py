import pytest

from contracts.records import Group, Rollout
from orchestrator.scheduling.reporting.batch import batch_metrics
from orchestrator.scheduling.reporting.progress import say

pytestmark = pytest.mark.quick


def group(env, version, rewards, **fields):
    rollouts = [
        Rollout(reward=each, components={"half": each / 2}, start_version=version, end_version=4, **fields)
        for each in rewards
    ]
    return Group(group_id=0, env=env, example_id=0, lineage="a", version=version, rollouts=rollouts)


def test_figures_overall_and_by_environment():
    groups = [
        group("a", 4, [1, 1], completion_tokens=10),
        group("a", 3, [1, 0], completion_tokens=20, truncated=True),
        group("b", 2, [0, 0.5], calls=4, tool_errors=3),
    ]
    row = batch_metrics(5, groups, {"step_s": 2.0, "env": {"a": {"failures": 1}, "idle": {"failures": 0}}})
    assert row["reward"] == pytest.approx(3.5 / 6)
    assert (row["staleness"], row["max_staleness"], row["turns"], row["tool_errors"]) == (1, 2, 2, 1)
    assert row["constant_share"] == pytest.approx(1 / 3)
    first = row["env"]["a"]
    assert (first["reward"], first["completion_tokens"], first["truncated_share"]) == (0.75, 15, 0.5)
    assert (first["components"], first["failures"]) == ({"half": 0.375}, 1)
    assert row["env"]["idle"] == {"failures": 0, "share": 0}
    assert [row["env"][name]["share"] for name in "ab"] == pytest.approx([2 / 3, 1 / 3])


def test_a_name_cannot_steer_the_terminal(capsys):
    say("a\x1b[2Jb")
    assert capsys.readouterr().out == "a\\x1b[2Jb\n"
