"""Router replay, against a router written out by hand."""

import random

import msgspec
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from contracts.records import Body, Call, EncodedGroup, Group, Rollout, RoutedExperts, link_calls, pack_floats, pack_ids
from contracts.store.validation import find_defect
from inflight_common.errors import ConfigError, RunError
from tests.trainer.support import learner_gradients, make_config, plain_logprobs, random_rollouts, relative_error


class Steered:
    """Qwen3-MoE, in which each layer takes the experts in `table`."""

    def __init__(self, folder):
        self.model, self.table, self.agreements = AutoModelForCausalLM.from_pretrained(folder), None, []
        for index, layer in enumerate(self.model.model.layers):
            layer.mlp.gate.register_forward_hook(lambda _, __, output, index=index: self._route(index, output[0]))

    def _route(self, layer, logits):
        chosen = torch.tensor(self.table[:, layer]).long()
        self.agreements += (logits.topk(2).indices.sort().values == chosen.sort().values).all(-1).tolist()
        return logits, logits.softmax(-1).gather(-1, chosen), chosen


def routed_group(steered, rollouts, most=4):
    """Rollouts 0 and 1 agree on the experts of a prefix, as do 2 and 3, but the pairs don't after its third token."""
    calls, terms, advantages = [], [], [1.0, -0.5, 0.3, -2.0]
    for index, turns in enumerate(rollouts):
        for prompt, completion in turns:
            ids = prompt + completion
            draws = [random.Random(str((ids[: at + 1], at > 2 and index // 2))) for at in range(len(ids))]
            steered.table = np.array([[rng.sample(range(4), 2) for _ in range(2)] for rng in draws], np.uint8)
            logprobs = plain_logprobs(steered.model, prompt, completion)[0]
            del steered.agreements[-1], steered.agreements[-len(ids)]  # the last token is never read
            terms.append(-advantages[index] * logprobs)
            experts = RoutedExperts(layers=2, per_token=2, width=1, ids=(steered.table[:-1] * (most // 4)).tobytes())
            tokens = {"prompt_tail": pack_ids(prompt), "completion_ids": pack_ids(completion), "experts": experts}
            sampled = {"logprobs": pack_floats(logprobs.tolist()), "temperature": 1, "version": 1, "end_version": 1}
            calls.append(Call(rollout=index, **tokens, **sampled))
    torch.cat(terms).mean().backward()
    summaries = [Rollout(reward=a, advantage=a, start_version=1, end_version=1) for a in advantages[: len(rollouts)]]
    group = Group(group_id=0, env="e", example_id=0, lineage="", version=1, rollouts=summaries)
    body = Body(calls=link_calls(calls), transcripts=[b"[]"] * len(rollouts))
    assert body.routed_experts() == [call.experts.ids for call in calls]
    return EncodedGroup(group, msgspec.msgpack.encode(body))


@pytest.mark.parametrize(
    "settings", [{}, {"micro_batch_tokens": 30}, {"layout": "plain"}, {"activation_checkpointing": True}], ids=str
)
def test_each_call_is_trained_on_its_own_routes_and_routers_still_learn(family, settings):
    steered = Steered(family("qwen3_moe"))
    group = routed_group(steered, random_rollouts(random.Random(0)))
    assert find_defect(group, transcripts=True) is None
    assert sum(call.experts.shared for call in group.decode_body().calls) > 20
    expected = {name: weight.grad for name, weight in steered.model.named_parameters()}
    config = make_config(family("qwen3_moe"), trainer={"router_replay": True, **settings})
    (found,), metrics = learner_gradients(config, [[group]])
    assert relative_error(found, expected) < 1e-4
    assert found["model.layers.0.mlp.gate.weight"].norm() > 0
    assert metrics.row()["logprob_gap_max"] < 1e-4


def test_the_metric_counts_routers_that_would_have_chosen_otherwise(family):
    steered = Steered(family("qwen3_moe"))
    group = routed_group(steered, [[(list(range(5, 45)), [7, 8, 9])]])
    replayed, free = (
        learner_gradients(make_config(family("qwen3_moe"), trainer={"router_replay": replay}), [[group]])[1].row()
        for replay in (True, False)
    )
    assert 0.5 < replayed["router_mismatch"] == pytest.approx(1 - np.mean(steered.agreements))
    assert ("router_mismatch" in free, free["logprob_gap_max"] > 0.01) == (False, True)


def test_a_dense_model_and_another_models_routes_are_refused(family):
    group = routed_group(Steered(family("qwen3_moe")), [[([5, 6, 7], [8])]], most=8)
    with pytest.raises(ConfigError, match="no mixture of experts"):
        learner_gradients(make_config(family("llama"), trainer={"router_replay": True}), [[group]])
    with pytest.raises(RunError, match="experts that the model does not have"):
        learner_gradients(make_config(family("qwen3_moe"), trainer={"router_replay": True}), [[group]])
