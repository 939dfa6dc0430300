"""Our gradient against that of TRL's GRPOTrainer, on one batch."""

import copy
import random

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from contracts.records import unpack_floats, unpack_ids
from testkit.tiny_model import build_tokenizer
from tests.trainer.support import TEXT, learner_gradients, make_config, make_group, relative_error
from trainer.learner import Learner
from trainer.world import World

TEMPERATURE, MAX_TOKENS = 0.7, 12
STALE = {"old_policy": "sampler"}  # so that the ratio is not 1, and clipping acts


def padded_pass(model, ids, count):
    table = (model(ids).logits[:, -count - 1 : -1] / TEMPERATURE).log_softmax(-1)
    return table.gather(-1, ids[:, -count:, None])[..., 0], -(table.exp() * table).sum(-1)


class Peer(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, logits_to_keep, **_):
        return *padded_pass(model, input_ids, logits_to_keep), None  # TRL's own is a GPU kernel


def trl_gradient(model, groups, folder, correction=None, base_model=None, **settings):
    arguments = GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        report_to="none",
        max_completion_length=MAX_TOKENS,
        use_bias_correction_kl=False,
        vllm_importance_sampling_mode=correction or "token_mask",
        **settings,
    )
    data = Dataset.from_dict({"prompt": ["a"]})
    peer = Peer(copy.deepcopy(model), lambda **_: [], arguments, data, processing_class=build_tokenizer())
    peer.use_vllm, peer.current_gradient_accumulation_steps = correction is not None, 1
    rows = [
        (each.group, *row)
        for each in groups
        for body in [each.decode_body()]
        for row in zip(body.calls, body.prompts(), strict=True)
    ]

    def padded(lists):
        return pad_sequence([torch.tensor(values) for values in lists], batch_first=True)

    prompts = padded(unpack_ids(prompt) for *_, prompt in rows)
    completions = padded(unpack_ids(call.completion_ids) for _, call, _ in rows)
    sampled = padded(unpack_floats(call.logprobs) for _, call, _ in rows)
    with torch.no_grad():
        base = padded_pass(base_model or model, torch.cat([prompts, completions], 1), completions.shape[1])[0]
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": completions,
        "completion_mask": (completions > 0).long(),
        "advantages": torch.tensor([group.rollouts[call.rollout].advantage for group, call, _ in rows]),
        "old_per_token_logps": None if correction else sampled,
        "sampling_per_token_logps": sampled,
        "ref_per_token_logps": base,
        "num_items_in_batch": (completions > 0).sum(),
    }
    peer.model.train().zero_grad()
    loss = peer._compute_loss(peer.model, inputs)
    loss.backward()
    return {name: weight.grad for name, weight in peer.model.named_parameters()}, loss.item()


@pytest.fixture(scope="module")
def groups(plain_model):
    rng = random.Random(0)

    def group():
        prompt = rng.choices(range(1, 200), k=9)
        rollouts = [[(prompt, rng.choices(range(1, 4), k=rng.randint(1, MAX_TOKENS)))] for _ in range(4)]
        return make_group(
            plain_model, rollouts, [rng.gauss(0, 1) for _ in range(4)], rng=rng, noise=0.6, temperature=TEMPERATURE
        )

    return [group() for _ in range(3)]


def bounds(mode, low, high):
    return {"correction": mode, "vllm_importance_sampling_clip_min": low, "vllm_importance_sampling_clip_max": high}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"preset": "grpo", **STALE}, {"loss_type": "grpo"}),
        ({"preset": "dr_grpo", **STALE}, {"loss_type": "dr_grpo"}),
        ({"preset": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        (
            {"preset": "gspo", "minibatches": 1, **STALE},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        ),
        ({"preset": "cispo", "max_ratio": 1.5, **STALE}, {"loss_type": "cispo", "epsilon_high": 1.5}),
        (
            {"preset": "dapo", "entropy_weight": 0.5, **STALE},
            {"loss_type": "dapo", "epsilon_high": 0.28, "entropy_coef": 0.5},
        ),
        ({"preset": "grpo"}, {"loss_type": "grpo", **bounds("token_truncate", None, 2.0)}),
        ({"preset": "dapo", "correction": "mask"}, {"loss_type": "dapo", **bounds("token_mask", 0.5, 2.0)}),
        (
            {"preset": "dapo", "correction": "mask", "correction_level": "product", "correction_min": 0.0},
            {"loss_type": "dapo", **bounds("sequence_mask", None, 2.0)},
        ),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_gradient_and_loss_match(tiny_model, plain_model, groups, tmp_path, ours, theirs):
    config = make_config(tiny_model, trainer={"algorithm": ours}, orchestrator={"sampling": {"max_tokens": MAX_TOKENS}})
    (found,), metrics = learner_gradients(config, [groups])
    expected, loss = trl_gradient(plain_model, groups, tmp_path, **theirs)
    assert relative_error(found, expected) < 1e-4
    row = metrics.row()
    assert row["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)
    assert row["clipped_share"] + row["masked_share"] > 0.02


def test_the_kl_penalty_matches_once_the_policy_has_moved(tiny_model, plain_model, groups, tmp_path):
    algorithm = {"preset": "grpo", "kl_weight": 0.5, **STALE}
    config = make_config(tiny_model, trainer={"algorithm": algorithm, "lr": 3e-3})
    moved = copy.deepcopy(plain_model)
    learner = Learner(config, World(), TEXT)
    learner.learn(2, [groups])
    moved.load_state_dict(learner.policy.model.state_dict())
    (found,), _ = learner_gradients(learner, [groups])
    expected, _ = trl_gradient(moved, groups, tmp_path, base_model=plain_model, loss_type="grpo", beta=0.5)
    assert relative_error(found, expected) < 1e-4
    assert relative_error(trl_gradient(moved, groups, tmp_path, loss_type="grpo")[0], expected) > 0.05
