"""The losses. Each gives one term a token; the step weighs, sums and normalises them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from contracts.config.algorithm import AlgorithmConfig
from inflight_common.errors import RunError
from inflight_common.user_code import configured_function

_MAX_LOG_RATIO = 20.0  # keeps exp finite
_LEAST_TAIL = 1e-5  # below it, 1 less a sum in float32 is mostly rounding


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of a micro-batch. Every tensor has one entry for each. A call is never split."""

    logprobs: Tensor  # the trainer's, with gradient
    entropy: Tensor  # with gradient
    old_logprobs: Tensor  # of `old_policy`
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None  # the base model's, if `kl_weight` is set
    advantages: Tensor
    calls: Tensor  # the number of the token's call, from 0
    # With top-k or score centering, a line for each token: of the sampler's likeliest tokens at its place.
    candidate_logprobs: Tensor | None = None  # with gradient
    candidate_sampler_logprobs: Tensor | None = None

    def call_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its call."""
        return torch.zeros_like(values).index_add(0, self.calls, values).index_select(0, self.calls)

    def call_mean(self, values: Tensor) -> Tensor:
        return self.call_sum(values) / self.call_sum(torch.ones_like(values))


@dataclass(frozen=True)
class Terms:
    loss: Tensor
    masked: Tensor | None = None  # for the metrics, as is `clipped`
    clipped: Tensor | None = None


Loss = Callable[[Tokens, AlgorithmConfig], Terms | Tensor]


def masked_ratio(tokens: Tokens, settings: AlgorithmConfig) -> Terms:
    log_ratio = tokens.logprobs - tokens.sampler_logprobs
    shift = tokens.logprobs.exp() - tokens.sampler_logprobs.exp()
    masked = shift * tokens.advantages.sign() > settings.max_probability_shift
    gain = tokens.advantages * _exp(log_ratio) * ~masked
    return Terms(settings.drift_penalty * log_ratio.square() - gain, masked=masked)


def score_centering(tokens: Tokens, settings: AlgorithmConfig) -> Terms:
    """Masked importance sampling, less its mean under the sampler, so that a mask can't make the policy drift."""

    def keeps(ratio: Tensor) -> Tensor:
        return ((ratio >= settings.min_ratio) & (ratio <= settings.max_ratio)).float()

    def tail(logprobs: Tensor) -> Tensor:
        return (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL)

    candidates, sampler = tokens.candidate_logprobs, tokens.candidate_sampler_logprobs
    assert candidates is not None
    assert sampler is not None
    ratio, fixed = _exp(tokens.logprobs.detach() - tokens.sampler_logprobs), candidates.detach()
    # The unlisted tokens count as one. Their score is minus that of the listed ones, since all add up to 0.
    mean_weights = fixed.exp() * (keeps(_exp(fixed - sampler)) - keeps(tail(fixed) / tail(sampler)))
    centered = keeps(ratio) * ratio * tokens.logprobs - (mean_weights * candidates).sum(-1)
    return Terms(-tokens.advantages * centered, masked=keeps(ratio) == 0)


def ppo(tokens: Tokens, settings: AlgorithmConfig) -> Terms:
    return _clipped(_exp(tokens.logprobs - tokens.old_logprobs), tokens.advantages, settings)


def gspo(tokens: Tokens, settings: AlgorithmConfig) -> Terms:
    # The call's ratio in value, the token's own in gradient. With one advantage a call, the sum has the gradient of
    # the call's ratio; with distillation's advantage for each token, credit still goes to that token.
    fixed = tokens.logprobs.detach()
    ratio = _exp(tokens.call_mean(fixed - tokens.old_logprobs) + (tokens.logprobs - fixed))
    return _clipped(ratio, tokens.advantages, settings)


def cispo(tokens: Tokens, settings: AlgorithmConfig) -> Terms:
    ratio = _exp(tokens.logprobs.detach() - tokens.old_logprobs)
    weight = ratio.clamp(max=settings.max_ratio)
    return Terms(-weight * tokens.advantages * tokens.logprobs, clipped=ratio > settings.max_ratio)


_BUILT_IN: dict[str, Loss] = {loss.__name__: loss for loss in (masked_ratio, score_centering, ppo, gspo, cispo)}


class Objective:
    """The configured loss, with importance correction, KL penalty and entropy bonus."""

    def __init__(self, settings: AlgorithmConfig) -> None:
        self._settings = settings
        self._loss: Loss = _BUILT_IN.get(settings.loss) or configured_function(
            "trainer.algorithm.loss", settings.loss, ("tokens", "settings"), settings.loss_args
        )
        self.needs_advantage = settings.loss in _BUILT_IN and not (settings.kl_weight or settings.entropy_weight)

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's loss, whether it was masked, and whether it was clipped."""
        settings, never = self._settings, torch.zeros_like(tokens.logprobs, dtype=torch.bool)
        result = self._loss(tokens, settings)
        terms = result if isinstance(result, Terms) else Terms(result)
        if not isinstance(terms.loss, Tensor) or terms.loss.shape != never.shape or not terms.loss.requires_grad:
            raise RunError(f"{settings.loss} must return one term a token, computed from tokens.logprobs or entropy.")
        loss = terms.loss
        masked, clipped = (never if flags is None else flags for flags in (terms.masked, terms.clipped))
        if settings.correction != "none":
            weight = _importance(tokens, settings.correction_level)
            over = weight > settings.correction_max
            if settings.correction == "truncate":
                loss, clipped = loss * weight.clamp(max=settings.correction_max), clipped | over
            else:
                outside = over | (weight < settings.correction_min)
                loss, masked = loss * weight * ~outside, masked | outside
        if tokens.reference_logprobs is not None:
            loss = loss + settings.kl_weight * k3(tokens.reference_logprobs - tokens.logprobs)
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * tokens.entropy
        return loss, masked, clipped


def k3(log_ratio: Tensor) -> Tensor:
    """An estimate of the KL divergence that is never negative."""
    log_ratio = log_ratio.clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _clipped(ratio: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Terms:
    free, held = ratio * advantages, ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages
    return Terms(-torch.minimum(free, held), clipped=held < free)


def _importance(tokens: Tokens, level: str) -> Tensor:
    log_ratio = tokens.old_logprobs - tokens.sampler_logprobs
    if level != "token":
        log_ratio = tokens.call_sum(log_ratio) if level == "product" else tokens.call_mean(log_ratio)
    return _exp(log_ratio)
