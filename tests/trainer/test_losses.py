"""Each loss and its gradient, against values worked out by hand."""

from math import exp, log

import pytest
import torch
from pydantic import ValidationError

from contracts.config.algorithm import AlgorithmConfig
from testkit.messages import naming
from trainer.losses import Objective, Tokens

pytestmark = pytest.mark.quick

# Two calls of two tokens. Trainer over old policy: 2, 1, 0.5, 0.9. Old policy over sampler: 3, 1, 0.8, 0.4.
PI, OLD, MU = [0.6, 0.1, 0.2, 0.18], [0.3, 0.1, 0.4, 0.2], [0.1, 0.1, 0.5, 0.5]
MOVING = {"minibatches": 2}


def evaluate(advantages=(1, 1, -2, -2), reference=None, **settings):
    logprobs = torch.tensor(PI).log().requires_grad_()
    tokens = Tokens(
        logprobs=logprobs,
        entropy=torch.tensor([1.0, 2, 3, 4]),
        old_logprobs=torch.tensor(OLD).log(),
        sampler_logprobs=torch.tensor(MU).log(),
        reference_logprobs=reference and torch.tensor(reference).log(),
        advantages=torch.tensor(advantages, dtype=torch.float32),
        calls=torch.tensor([0, 0, 1, 1]),
    )
    loss, masked, clipped = Objective(AlgorithmConfig(**settings))(tokens)
    loss.sum().backward()
    return loss.tolist(), logprobs.grad.tolist(), masked.tolist(), clipped.tolist()


def close(values):
    return pytest.approx(values, abs=1e-5)


def test_masked_ratio_masks_only_moves_in_the_advantages_direction():
    drift = [log(6), 0, log(0.4), log(0.36)]
    loss, gradient, masked, _ = evaluate([1, 1, -2, 2])
    assert masked == [True, False, True, False]
    assert loss == close([gain + 0.001 * d**2 for gain, d in zip([0, -1, 0, -0.72], drift, strict=True)])
    assert gradient == close([gain + 0.002 * d for gain, d in zip([0, -1, 0, -0.72], drift, strict=True)])
    assert evaluate([-1, 1, 2, 0])[2] == [False] * 4


def test_ppo_clips_only_what_would_gain():
    loss, gradient, _, clipped = evaluate(loss="ppo", clip_high=0.28, **MOVING)
    assert (loss, gradient) == (close([-1.28, -1, 1.6, 1.8]), close([0, -1, 0, 1.8]))
    assert clipped == [True, False, True, False]
    assert evaluate([-1, -1, 2, 2], loss="ppo")[1] == close([2, 1, -1, -1.8])


def test_gspo_uses_each_calls_geometric_mean():
    loss, gradient, _, clipped = evaluate(loss="gspo", clip_high=0.5, **MOVING)
    assert (loss, gradient) == (close([-(2**0.5)] * 2 + [1.6] * 2), close([-(2**0.5)] * 2 + [0] * 2))
    assert clipped == [False, False, True, True]


def test_cispo_caps_the_weight_but_keeps_the_gradient():
    loss, gradient, _, clipped = evaluate(loss="cispo", max_ratio=1.5, **MOVING)
    assert gradient == close([-1.5, -1, 1, 1.8])
    assert loss == close([-1.5 * log(0.6), -log(0.1), log(0.2), 1.8 * log(0.18)])
    assert clipped == [True, False, False, False]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"correction": "truncate"}, [2, 1, 0.8, 0.4]),
        ({"correction": "mask"}, [0, 1, 0.8, 0]),
        ({"correction": "truncate", "correction_level": "product"}, [2, 2, 0.32, 0.32]),
        ({"correction": "mask", "correction_level": "product", "correction_max": 3.5}, [3, 3, 0, 0]),
        ({"correction": "mask", "correction_level": "geometric"}, [3**0.5] * 2 + [0.32**0.5] * 2),
    ],
)
def test_importance_correction(settings, weights):
    loss, _, masked, _ = evaluate(loss="ppo", **settings)
    assert loss == close([term * weight for term, weight in zip([-1.2, -1, 1.6, 1.8], weights, strict=True)])
    assert masked == [weight == 0 for weight in weights]


def test_decoupled_ppo():
    loss, gradient, _, _ = evaluate(preset="decoupled_ppo")
    assert (loss, gradient) == (close([-1.4 * 3, -1, 1.2 * 0.8, 1.8 * 0.4]), close([0, -1, 0, 1.8 * 0.4]))


def test_kl_penalty_and_entropy_bonus():
    reference = [0.3, 0.1, 0.4, 0.18 * exp(1)]
    loss, gradient, _, _ = evaluate([0] * 4, reference, loss="ppo", kl_weight=2, entropy_weight=0.1)
    assert loss == close([2 * (log(2) - 0.5) - 0.1, -0.2, 2 * (1 - log(2)) - 0.3, 2 * (exp(1) - 2) - 0.4])
    assert gradient == close([1, 0, -2, 2 * (1 - exp(1))])


def test_a_key_that_is_given_beats_the_preset_and_only_it_is_saved():
    settings = AlgorithmConfig(preset="gspo", minibatches=2)
    assert (settings.loss, settings.clip_low, settings.minibatches) == ("gspo", 3e-4, 2)
    assert settings.model_dump(exclude_unset=True) == {"preset": "gspo", "minibatches": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip_low": 0.1}, naming("clip_low", "no effect")),
        ({"preset": "grpo", "clip_high": 0.3}, "minibatches above 1"),
        ({"loss": "ppo", "drift_penalty": 0.1}, naming("drift_penalty", "no effect")),
        ({"correction": "mask"}, "count it twice"),
        ({"loss": "ppo", "correction": "mask", "correction_min": 3.0}, "every token is masked"),
        ({"loss": "grpo"}, "Choose masked_ratio, ppo"),
    ],
)
def test_settings_that_would_not_act_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        AlgorithmConfig(**settings)
