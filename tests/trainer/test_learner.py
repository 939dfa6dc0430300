import copy
import itertools
import math
import random

import msgspec
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from contracts.config.algorithm import PRESETS
from contracts.records import EncodedGroup, pack_floats, unpack_floats
from inflight_common.errors import ConfigError, RunError
from orchestrator.scheduling.advantages import assign_advantages
from testkit.messages import naming
from tests.trainer.support import (
    TEXT,
    default_gradient,
    learner_gradients,
    make_config,
    make_group,
    plain_logprobs,
    random_groups,
    relative_error,
)
from trainer.learner import Learner
from trainer.optimizer import learning_rate
from trainer.world import World

PROMPT = list(range(10, 30))


def reinforce(tokens, settings):
    return -tokens.advantages * tokens.logprobs


def one_number(tokens, settings):
    return tokens.logprobs.sum()


def test_streamed_chunks_give_the_whole_batchs_gradient(tiny_model, plain_model):
    groups = random_groups(plain_model, 0, count=5)
    groups[1].group.rollouts[0].masked = True
    learner = Learner(make_config(tiny_model), World(), TEXT)

    def stream():
        yield groups[:1]
        assert learner.optimizer.has_gradient, "work starts before the next chunk is asked for"
        yield from (groups[1:4], [], groups[4:])

    (found,), _ = learner_gradients(learner, stream())
    assert relative_error(found, default_gradient(plain_model, groups)) < 1e-5


def test_shared_prompts_and_turns_are_computed_once(tiny_model, plain_model):
    def rollout(word):
        return [(PROMPT + [word, word, 9] * turn, [word, word]) for turn in range(8)]

    _, metrics = learner_gradients(
        make_config(tiny_model), [[make_group(plain_model, [rollout(1), rollout(2)], [1, -1])]]
    )
    assert metrics.row()["train_tokens"] == len(PROMPT) + 2 * (7 * 3 + 1)


def test_a_group_with_no_advantage_costs_nothing_but_counts(tiny_model, plain_model):
    rollouts = [[(PROMPT, [1, 2])], [(PROMPT, [3, 4])]]
    useful = make_group(plain_model, rollouts, [1, -1])
    flat = make_group(plain_model, [[([7] * 9, [5] * 6)], [([7] * 9, [6] * 6)]], [0, 0])
    (alone,), _ = learner_gradients(make_config(tiny_model), [[useful]])
    (both,), metrics = learner_gradients(make_config(tiny_model), [[useful, flat]])
    assert relative_error({name: gradient * 4 for name, gradient in both.items()}, alone) < 1e-6
    assert metrics.row()["train_tokens"] == len(PROMPT) + 2
    assert learner_gradients(make_config(tiny_model), [[flat]])[0] == []
    with_bonus = make_config(tiny_model, trainer={"algorithm": {"entropy_weight": 0.1}})
    assert learner_gradients(with_bonus, [[flat]])[1].row()["grad_norm"] > 0


def test_an_environment_whose_groups_are_all_constant_still_has_its_entropy_measured(tiny_model, plain_model):
    def flat(env):
        return make_group(plain_model, [[([7] * 9, [5, 6])]] * 2, [0, 0], env=env)

    useful = make_group(plain_model, [[(PROMPT, [1])], [(PROMPT, [3])]], [1, -1], env="live")
    for algorithm in ({}, {"minibatches": 2}):
        config = make_config(tiny_model, trainer={"algorithm": algorithm, "lr": 0.1})
        row = learner_gradients(config, [[flat("live"), flat("collapsed")], [useful]])[1].row()
        found = {env: each["entropy"] for env, each in row["train_env"].items()}
        expected = {"collapsed": ([7] * 9, [5, 6]), "live": (PROMPT, [1])}
        assert found == pytest.approx(
            {env: plain_logprobs(plain_model, *call)[1].mean().item() for env, call in expected.items()}
        )
        assert row["train_tokens"] == len(PROMPT)


def test_dapo_clips_a_rising_ratio_later_than_a_falling_one(tiny_model, plain_model):
    def clipped(ratio, advantage):
        group = make_group(plain_model, [[(PROMPT, [1])]], [advantage])
        body = group.decode_body()
        body.calls[0].logprobs = pack_floats([unpack_floats(body.calls[0].logprobs)[0] - math.log(ratio)])
        stale = EncodedGroup(group.group, msgspec.msgpack.encode(body))
        config = make_config(tiny_model, trainer={"algorithm": {"preset": "dapo"}})
        return learner_gradients(config, [[stale]])[1].row()["clipped_share"]

    assert [clipped(1.25, 1), clipped(1.3, 1), clipped(0.82, -1), clipped(0.75, -1)] == [0, 1, 0, 1]


def test_an_adapter_computes_in_the_compute_dtype_and_keeps_a_float32_master(tiny_model, plain_model):
    products = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator is torch.ops.aten.mm.default and 3 in (*arguments[0].shape, *arguments[1].shape):
                products.add(arguments[0].dtype)
            return operator(*arguments, **keywords or {})

    learner = Learner(make_config(tiny_model, trainer={"dtype": "bfloat16", "lora": {"rank": 3}}), World(), TEXT)
    with Products():
        (gradient,), _ = learner_gradients(learner, [random_groups(plain_model, 0, count=1)])
    assert products == {torch.bfloat16}
    assert {each.dtype for each in [*learner.optimizer.weights.values(), *gradient.values()]} == {torch.float32}


def test_distillation_adds_the_teachers_lead_to_each_token(tiny_model, plain_model):
    alone = make_group(plain_model, [[(PROMPT, [1, 2, 3])]], [0], distill_weight=1.0)
    groups = [alone, *random_groups(plain_model, 0, distill_weight=0.3), *random_groups(plain_model, 1, count=1)]
    (found,), _ = learner_gradients(make_config(tiny_model), [groups])
    assert relative_error(found, default_gradient(plain_model, groups)) < 1e-5


@pytest.mark.parametrize(
    ("reduction", "weights"), [("token", [1 / 6, 1 / 6]), ("sequence", [1 / 10, 1 / 2]), ("constant", [1 / 16] * 2)]
)
def test_a_users_loss_under_each_reduction_with_a_rollout_split_over_micro_batches(
    tiny_model, plain_model, reduction, weights
):
    rollouts = [[(PROMPT, [1, 2]), ([4] * 20, [3, 4, 5])], [(PROMPT, [6])]]
    trainer = {
        "algorithm": {"loss": "tests.trainer.test_learner:reinforce", "reduction": reduction},
        "micro_batch_tokens": 25,
    }
    config = make_config(tiny_model, trainer=trainer, orchestrator={"sampling": {"max_tokens": 8}})
    _, metrics = learner_gradients(config, [[make_group(plain_model, rollouts, [2, -1])]])
    totals = [sum(plain_logprobs(plain_model, *call)[0].sum().item() for call in calls) for calls in rollouts]
    assert metrics.row()["loss"] == pytest.approx(-2 * totals[0] * weights[0] + totals[1] * weights[1], rel=1e-5)


def test_a_users_loss_of_the_wrong_shape_is_explained(tiny_model, plain_model):
    config = make_config(tiny_model, trainer={"algorithm": {"loss": "tests.trainer.test_learner:one_number"}})
    with pytest.raises(RunError, match="one term a token"):
        learner_gradients(config, [random_groups(plain_model, 0, count=1)])


def test_later_minibatches_take_their_ratio_to_the_policy_as_the_step_began(tiny_model, plain_model):
    groups = random_groups(plain_model, 0, count=2, noise=0)  # so the sampler is that policy too

    def run(**algorithm):
        config = make_config(tiny_model, trainer={"lr": 3e-3, "algorithm": {"loss": "ppo", **algorithm}})
        return Learner(config, World(), TEXT)

    found, metrics = learner_gradients(run(minibatches=2), [groups])
    by_hand = run(old_policy="sampler")
    expected = [learner_gradients(by_hand, [[group]])[0][0] for group in groups]
    assert max(map(relative_error, found, expected)) < 1e-3
    assert metrics.row()["clipped_share"] > 0.05
    assert metrics.row()["mismatch_kl"] < 1e-8


def test_presets_give_pairwise_different_gradients_off_policy(tiny_model, plain_model):
    groups, directions = random_groups(plain_model, 0, count=4, noise=1.2), {}
    for preset in PRESETS:
        config = make_config(tiny_model, trainer={"algorithm": {"preset": preset}})
        assign_advantages([each.group for each in groups], config)
        total = sum(
            torch.cat([g.flatten() for g in update.values()]) for update in learner_gradients(config, [groups])[0]
        )
        directions[preset] = total / total.norm()
    for first, second in itertools.combinations(PRESETS, 2):
        assert (directions[first] - directions[second]).norm() > 0.01, (first, second)


def test_updates_are_those_of_torchs_adamw_with_clipping_and_warm_up(tiny_model, plain_model):
    settings = {"lr": 1e-3, "warmup_steps": 2, "max_grad_norm": 0.5, "beta2": 0.9, "weight_decay": 0.5, "eps": 1e-4}
    learner, model = Learner(make_config(tiny_model, trainer=settings), World(), TEXT), copy.deepcopy(plain_model)
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.9), weight_decay=0.5, eps=1e-4)
    for step, rate in enumerate([5e-4, 1e-3, 1e-3], 1):
        groups = random_groups(plain_model, step, count=1)
        default_gradient(model, groups)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
        assert learner.learn(step, [groups]).row()["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert norm > 0.5
    torch.testing.assert_close(learner.policy.model.state_dict(), model.state_dict(), atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [5] * 4), ("linear", [5, 4, 3, 2]), ("cosine", [5, 3 + 2**0.5, 3, 3 - 2**0.5])],
)
def test_schedules(schedule, expected):
    settings = {"lr": 5, "warmup_steps": 2, "schedule": schedule, "min_lr": 0 if schedule == "constant" else 1}
    config = make_config("any", trainer=settings, max_steps=6)
    assert [learning_rate(config, step) for step in range(1, 7)] == pytest.approx([2.5, 5, *expected])


def test_a_non_finite_gradient_is_skipped_and_several_in_a_row_stop_the_run(tiny_model, plain_model):
    rollouts = [[(PROMPT, [1])], [(PROMPT, [2])]]
    good, bad = (make_group(plain_model, rollouts, [value, -1]) for value in (1, math.inf))
    learner = Learner(make_config(tiny_model, trainer={"max_skipped_steps": 2, "lr": 0}), World(), TEXT)
    assert learner_gradients(learner, [[bad]])[0] == []
    assert relative_error(learner_gradients(learner, [[good]])[0][0], default_gradient(plain_model, [good])) < 1e-5
    learner.learn(4, [[bad]])
    assert learner.optimizer.skipped == 2
    with pytest.raises(RunError, match=naming("not finite", "2 times")):
        learner.learn(5, [[bad]])


def test_metrics_by_environment(tiny_model, plain_model):
    fresh = make_group(plain_model, [[(PROMPT, [1, 2])]], [1], temperature=0.6, version=4, env="fresh")
    stale = make_group(plain_model, [[(PROMPT, [3] * 6)]], [3], noise=0.5, rng=random.Random(1), version=2, env="stale")
    row = learner_gradients(make_config(tiny_model), [[fresh, stale]], step=5)[1].row()
    by_env = row["train_env"]
    assert by_env["fresh"]["entropy"] == pytest.approx(
        plain_logprobs(plain_model, PROMPT, [1, 2], 0.6)[1].mean().item()
    )
    assert by_env["fresh"]["mismatch_kl"] < 1e-9 < 0.01 < by_env["stale"]["mismatch_kl"]
    assert row["mismatch_kl"] == pytest.approx(by_env["stale"]["mismatch_kl"] * 6 / 8)
    assert (row["reward"], row["staleness"]) == (2, 1)
    assert row["logprob_gap_max"] < 1e-5


def test_lora_takes_the_base_as_its_reference(tiny_model, plain_model):
    trainer = {"lora": {"rank": 2}, "lr": 1e-2, "algorithm": {"loss": "ppo", "kl_weight": 1.0}}
    learner, completion = Learner(make_config(tiny_model, trainer=trainer), World(), TEXT), [1, 2, 3]
    learner.learn(2, [random_groups(plain_model, 0)])
    assert all("lora_" in name for name in learner.optimizer.weights)
    merged = copy.deepcopy(plain_model)
    for name, weight in learner.optimizer.weights.items():
        if name.endswith("lora_A.default.weight"):
            change = learner.optimizer.weights[name.replace("lora_A", "lora_B")] @ weight * 32 / 2
            merged.get_parameter(name.replace("lora_A.default.", "")).data += change.detach()
    gap = plain_logprobs(plain_model, PROMPT, completion)[0] - plain_logprobs(merged, PROMPT, completion)[0]
    row = learner.learn(3, [[make_group(plain_model, [[(PROMPT, completion)]], [0])]]).row()
    assert row["loss"] == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=1e-3)
    assert row["loss"] > 1e-3


def test_an_unknown_lora_target_is_refused_with_the_choices(tiny_model):
    with pytest.raises(ConfigError, match=naming('"query"', "q_proj")):
        Learner(make_config(tiny_model, trainer={"lora": {"target_modules": ["query"]}}), World(), TEXT)
