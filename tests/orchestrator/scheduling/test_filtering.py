import pytest

from contracts.config import Config
from contracts.records import Group, Rollout
from orchestrator.scheduling.advantages import teaches_despite_equal_rewards

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("algorithm", "lengths", "distill_weight", "teaches"),
    [
        ({}, (5, 9), 0, False),
        ({}, (5, 9), 1, True),
        ({"length_penalty": 0.01}, (5, 9), 0, True),
        ({"length_penalty": 0.01}, (9, 9), 0, False),
        ({"overlong_penalty": 1.0}, (5, 10), 0, True),
        ({"overlong_penalty": 1.0}, (5, 7), 0, False),
        ({"advantage": "gdpo"}, (5, 9), 0, True),
    ],
)
def test_a_group_of_equal_rewards_may_teach(algorithm, lengths, distill_weight, teaches):
    orchestrator = {"dynamic_sampling": True, "sampling": {"max_tokens": 10}, "env": [{"id": "a"}]}
    values = {"output_dir": "run", "model": {"name": "m"}, "orchestrator": orchestrator}
    config = Config.model_validate({**values, "trainer": {"algorithm": algorithm}})
    parts = [{"x": 1.0, "y": 0.0}, {"x": 0.0, "y": 0.5}]
    rollouts = [
        Rollout(reward=1, components=components, completion_tokens=length, start_version=0, end_version=0)
        for components, length in zip(parts, lengths, strict=True)
    ]
    names = {"group_id": 0, "env": "a", "example_id": 0, "lineage": "", "version": 0}
    group = Group(rollouts=rollouts, reward_weights={"x": 1, "y": 2}, distill_weight=distill_weight, **names)
    assert teaches_despite_equal_rewards(group, config) == teaches
