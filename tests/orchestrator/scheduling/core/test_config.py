import pytest

from contracts.config.scheduling import LaneConfig, SchedulingConfig

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("keys", "slots"),
    [
        ({}, 64),
        ({"max_inflight_rollouts": 3}, 3),
        ({"oversampling_factor": 1.5}, 96),
        ({"oversampling_factor": 1.5, "max_inflight_rollouts": 96}, 96),
        ({"batch_size": 200, "oversampling_factor": 1.15}, 230),  # 229.99... in floating point
    ],
)
def test_slots(keys, slots):
    assert SchedulingConfig(**keys).slots == slots


@pytest.mark.parametrize(
    ("keys", "lane", "fix"),
    [
        ({"batch_size": 60}, {}, "Set batch_size to 56 or 64"),
        ({"oversampling_factor": 2, "max_inflight_rollouts": 64}, {}, "set max_inflight_rollouts to 128"),
        ({"oversampling_factor": 0.001}, {}, "at least 0.0156"),
        ({"oversampling_factor": 2, "batch_tokens": 1000}, {}, "Set max_inflight_rollouts instead"),
        ({"surplus_ratio": 1}, {}, 'only with policy = "oversample"'),
        ({"max_replacements": 9}, {}, "only with dynamic_sampling"),
        ({"min_chunk_groups": 9}, {}, "at most 8"),
        ({"dynamic_sampling": True}, {"rollouts_per_example": 1}, "rollouts_per_example to at least 2"),
        ({}, {"rollouts_per_example": 65}, "batch_size to at least 65"),
        ({}, {"max_inflight_rollouts": 65}, "has 64 slots"),
        ({}, {"pools": {}}, "Set easy_reward or hard_reward"),
        ({}, {"pools": {"easy_reward": 1, "hard_share": 0.5}}, "Set hard_reward too"),
        ({}, {"pools": {"easy_reward": 0.2, "hard_reward": 0.8}}, "hard_reward below easy_reward 0.2"),
    ],
)
def test_what_could_not_work_or_would_not_act_is_refused_with_its_fix(keys, lane, fix):
    with pytest.raises(ValueError, match=fix):
        SchedulingConfig(**keys).check_lanes({"a": LaneConfig(**lane)})
