import pytest

from contracts.config import Config
from contracts.records import Group, Rollout
from inflight_common.errors import ConfigError, RunError
from orchestrator.scheduling.advantages import assign_advantages
from testkit.messages import naming

pytestmark = pytest.mark.quick


def group(rewards, weights=None, **columns):
    rollouts = [
        Rollout(reward=reward, start_version=0, end_version=0, **{key: column[i] for key, column in columns.items()})
        for i, reward in enumerate(rewards)
    ]
    return Group(
        group_id=0, env="e", example_id=0, lineage="", version=0, rollouts=rollouts, reward_weights=weights or {}
    )


def advantages(*groups, max_tokens=100, **algorithm):
    orchestrator = {"env": [{"id": "e", "sampling": {"max_tokens": max_tokens}}]}
    settings = {"output_dir": "x", "model": {"name": "x", "max_seq_len": 500}, "orchestrator": orchestrator}
    assign_advantages(groups, Config.model_validate({**settings, "trainer": {"algorithm": algorithm}}))
    return [rollout.advantage for each in groups for rollout in each.rollouts]


@pytest.mark.parametrize(
    ("name", "expected"),
    [  # the mean is 2, and the standard deviation is sqrt(7) = 2.64575
        ("centred", [-2, -1, 3]),
        ("grpo", [-2 / 2.64585, -1 / 2.64585, 3 / 2.64585]),
        ("rloo", [0 - 3, 1 - 2.5, 5 - 0.5]),
        ("maxrl", [-1, -0.5, 1.5]),
    ],
)
def test_values(name, expected):
    assert advantages(group([0, 1, 5]), group([7, 7]), advantage=name) == pytest.approx([*expected, 0, 0], rel=1e-5)


@pytest.mark.parametrize("name", ["centred", "grpo", "rloo", "maxrl", "gdpo"])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [0, 0], [0.7]])
def test_a_constant_group_has_exactly_none(name, rewards):
    assert advantages(group(rewards), group([0, 1]), advantage=name)[: len(rewards)] == [0] * len(rewards)


def test_gdpo_standardises_each_component_then_the_batch():
    parts = [
        {"a": 0, "b": 200, "unweighted": 9},
        {"a": 1, "b": 0, "unweighted": 0},
        {"a": 2, "b": 100, "unweighted": 4},
    ]
    first = group([0, 0, 0], {"a": 2, "b": 1}, components=parts)  # 2 x (-1, 0, 1) + (1, -1, 0)
    second = group([0, 3, 6])  # no components: (-1, 0, 1)
    expected = [value / (8 / 5) ** 0.5 for value in (-1, -1, 2, -1, 0, 1)]
    assert advantages(first, second, advantage="gdpo") == pytest.approx(expected, abs=5e-4)


def test_maxrl_refuses_negative_rewards():
    with pytest.raises(ConfigError, match="e gave -1"):
        advantages(group([-1, 2]), advantage="maxrl")


def test_length_penalty():
    assert advantages(group([1, 1], completion_tokens=[10, 30]), length_penalty=0.01) == pytest.approx([0.1, -0.1])


def test_overlong_penalty_falls_linearly_over_the_last_fifth():
    found = advantages(group([0] * 4, completion_tokens=[10, 80, 85, 100]), overlong_penalty=1.0)
    assert [value - found[0] for value in found] == pytest.approx([0, 0, -0.25, -1])


def test_overlong_penalty_counts_the_room_that_the_context_leaves():
    rollouts = group([0, 0], completion_tokens=[1, 180], prompt_tokens=[300, 300])
    assert advantages(rollouts, max_tokens=None, overlong_penalty=1.0) == pytest.approx([0.25, -0.25])


@pytest.mark.parametrize("masking", [True, False])
def test_truncated_rollouts_are_masked_but_stay_in_the_baseline(masking):
    rollouts = group([0, 1], truncated=[True, False])
    assert advantages(rollouts, mask_truncated=masking) == [-0.5, 0.5]
    assert [rollout.masked for rollout in rollouts.rollouts] == [masking, False]


def test_a_users_function_loads_from_the_working_directory(tmp_path, monkeypatch):
    source = "def best(rewards, group): return [r == max(rewards) for r in rewards]\ndef short(*_): return [1]\n"
    (tmp_path / "own_advantages.py").write_text(f"{source}def faulty(*_): return 1 / 0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    assert advantages(group([1, 4, 2]), advantage="own_advantages:best") == [0, 1, 0]
    with pytest.raises(RunError, match=naming("finite number", 2)):
        advantages(group([1, 4]), advantage="own_advantages:short")
    with pytest.raises(RunError, match=r"ZeroDivisionError.*own_advantages.py:3"):  # which no restart follows
        advantages(group([1, 4]), advantage="own_advantages:faulty")
    with pytest.raises(ConfigError, match="can't load"):
        advantages(group([1, 4]), advantage="own_advantages:absent")
