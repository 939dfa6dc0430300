from types import SimpleNamespace

import pytest

from contracts.config.env import EnvConfig
from contracts.records import Rollout
from inflight_rl.check.mistakes import likely_mistakes
from inflight_rl.check.trial import Trial, TrialGroup

pytestmark = pytest.mark.quick


def mistakes(rewards=(0, 1), replies=("a", "b"), **fields):
    fields = {"components": {}, "start_version": 0, "end_version": 0, "calls": 1, **fields}
    rollouts = [Rollout(reward=reward, **fields) for reward in rewards]
    group = TrialGroup(0, rollouts, [[{"role": "assistant", "content": reply}] for reply in replies])
    return list(likely_mistakes(Trial(EnvConfig(id="qa"), True, SimpleNamespace(eval_on_training_rows=0), [group])))


@pytest.mark.parametrize("replies", [("a", "b"), ("<think>a <tool_call>?</think>a", "b")])
def test_a_sound_group_gets_no_warning(replies):
    assert mistakes(replies=replies) == []


@pytest.mark.parametrize(
    ("group", "advice"),
    [
        ({"rewards": (1, 1), "replies": ("a", "a")}, "sampling.temperature"),
        ({"rewards": (1, 1)}, "grader"),
        ({"replies": ("<tool_call>{", "b")}, "inference.tool_call_parser"),
        ({"truncated": True}, "sampling.max_tokens"),
        ({"calls": 0}, "policy"),
    ],
)
def test_each_symptom_gets_its_own_advice(group, advice):
    (warning,) = mistakes(**group)
    assert advice in warning
