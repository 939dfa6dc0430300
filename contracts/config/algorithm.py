"""`[trainer.algorithm]`, and the papers' presets."""

import re
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from contracts.config.section import AMERICAN_SPELLINGS, EitherSpelling, Section

ADVANTAGES = ("centred", "grpo", "rloo", "maxrl", "gdpo")
LOSSES = ("masked_ratio", "ppo", "gspo", "cispo", "score_centering")
_RATIO_TO_SAMPLER = ("masked_ratio", "score_centering")
_CENTERED_TOKENS = 8

# The papers sample from the policy that they update. Truncated correction keeps their losses sound on stale rollouts,
# and changes nothing on fresh ones.
_PPO = {"loss": "ppo", "advantage": "grpo", "correction": "truncate"}
PRESETS: dict[str, dict[str, Any]] = {
    "dppo": {},
    "grpo": {**_PPO, "reduction": "sequence"},
    "dr_grpo": {**_PPO, "advantage": "centred", "reduction": "constant"},
    "dapo": {**_PPO, "clip_high": 0.28, "mask_truncated": True, "overlong_penalty": 1.0},
    "gspo": {**_PPO, "loss": "gspo", "reduction": "sequence", "clip_low": 3e-4, "clip_high": 4e-4, "minibatches": 4},
    "cispo": {**_PPO, "loss": "cispo", "correction_max": 5.0},
    "decoupled_ppo": {
        **_PPO,
        "clip_low": 0.4,
        "clip_high": 0.4,
        "correction": "mask",
        "correction_min": 0.0,
        "correction_max": 5.0,
    },
}
_OWN = 'a function of your own, as {} = "module:name"'
_RATIO_KEYS = {"old_policy", "correction", "correction_level", "correction_min", "correction_max"}


class AlgorithmConfig(Section):
    preset: Literal["dppo", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "decoupled_ppo"] = "dppo"
    """A paper's settings, for the keys below that are not given. Their defaults are those of "dppo"."""

    advantage: EitherSpelling = Field(default="centred", examples=[*ADVANTAGES, *AMERICAN_SPELLINGS])
    """One of centred (or centered), grpo, rloo, maxrl and gdpo, or your own function as "module:name"."""
    advantage_args: dict[str, Any] = {}
    """Keyword arguments of your own advantage function."""
    length_penalty: NonNegativeFloat = 0
    """Taken off a rollout's reward for each sampled token."""
    overlong_penalty: NonNegativeFloat = 0
    """Taken off the reward of a rollout that samples all the tokens it may."""
    overlong_share: float = Field(default=0.2, gt=0, le=1)
    """That penalty grows linearly over this last share of the tokens."""
    mask_truncated: bool = False
    """Leave truncated rollouts out of the loss. Their rewards still count in the group's baseline."""

    loss: str = Field(default="masked_ratio", examples=[*LOSSES])
    """One of masked_ratio, score_centering, ppo, gspo and cispo, or your own function as "module:name". The first two
    correct for off-policy tokens themselves, by importance sampling; the others leave that to `old_policy` and
    `correction`."""
    loss_args: dict[str, Any] = {}
    """Keyword arguments of your own loss function."""
    reduction: Literal["token", "sequence", "constant"] = "token"
    """The mean over tokens; the mean over rollouts of each one's mean; or the sum over rollouts x `max_tokens`."""
    minibatches: PositiveInt = 1
    """Optimizer steps in a step, each on its share of the groups."""
    max_probability_shift: PositiveFloat = 0.2
    """masked_ratio: masks an off-policy token whose probability has moved this far in its advantage's direction."""
    drift_penalty: NonNegativeFloat = 0.001
    """masked_ratio: the weight of the squared log ratio to the sampler."""
    old_policy: Literal["trainer", "sampler"] = "trainer"
    """ppo, gspo and cispo: the ratio is to the trainer as the step began, or to the server that sampled. With
    "sampler", the ratio itself is the importance sampling weight of off-policy tokens."""
    clip_low: float = Field(default=0.2, gt=0, le=1)
    """ppo and gspo: the ratio is clipped at 1 minus this."""
    clip_high: PositiveFloat = 0.2
    """ppo and gspo: the ratio is clipped at 1 plus this."""
    min_ratio: float = Field(default=0.5, ge=0, lt=1)
    """score_centering: masks a token whose importance sampling ratio is below this."""
    max_ratio: PositiveFloat = 5
    """cispo: the cap on the importance sampling ratio. score_centering: masks a token whose ratio is above this."""
    correction: Literal["none", "truncate", "mask"] = "none"
    """Importance sampling for off-policy rollouts. It weighs the loss by old policy over sampler: capped at
    `correction_max` (truncated importance sampling), or zero outside the two bounds (masked importance sampling)."""
    correction_level: Literal["token", "product", "geometric"] = "token"
    """The importance sampling weight is each token's own, or the product or the geometric mean over its call."""
    correction_min: NonNegativeFloat = 0.5
    """The lower bound of the importance sampling weight, with `correction = "mask"`."""
    correction_max: PositiveFloat = 2
    """The upper bound of the importance sampling weight, with either correction."""
    kl_weight: NonNegativeFloat = 0
    """The weight of the KL divergence (k3) from the base model."""
    entropy_weight: NonNegativeFloat = 0
    """The weight of the entropy bonus."""

    @property
    def needs_whole_batch(self) -> str | None:
        """The setting, if there is one, that rules out streaming."""
        if self.advantage == "gdpo":
            return 'trainer.algorithm.advantage = "gdpo"'
        return f"trainer.algorithm.minibatches = {self.minibatches}" if self.minibatches > 1 else None

    @property
    def likeliest_tokens(self) -> int:
        """How many of the sampler's likeliest tokens the loss needs, at each place of a reply."""
        return _CENTERED_TOKENS if self.loss == "score_centering" else 0

    @model_validator(mode="after")
    def _apply_preset(self) -> Self:
        # Past `model_fields_set`, so that a saved config holds only what was written.
        self.__dict__.update({k: v for k, v in PRESETS[self.preset].items() if k not in self.model_fields_set})
        if self.preset == "dapo" and self.minibatches == 1 and not self.model_fields_set & _RATIO_KEYS:
            self.__dict__["old_policy"] = "sampler"  # a ratio to the trainer would be 1, and never reach the clip
        if self.loss in _RATIO_TO_SAMPLER or self.old_policy == "sampler":
            if "correction" in self.model_fields_set and self.correction != "none":
                raise ValueError("this loss's ratio is to the sampler, so correction would count it twice. Remove it.")
            self.__dict__["correction"] = "none"
        for key, known in (("advantage", ADVANTAGES), ("loss", LOSSES)):
            name = getattr(self, key)
            if name not in known and not re.fullmatch(r"[\w.]+:[\w.]+", name):
                raise ValueError(f'{key} "{name}" is unknown. Choose {", ".join(known)}, or give "module:function".')
        if self.correction == "mask" and self.correction_min >= self.correction_max:
            raise ValueError("correction_min must be below correction_max, or every token is masked.")
        if self.loss == "score_centering" and self.max_ratio <= 1:
            raise ValueError("max_ratio must be above 1 with score_centering, or fresh tokens are masked.")
        self._refuse_unused_keys()
        return self

    def _refuse_unused_keys(self) -> None:
        own = self.loss not in LOSSES  # it is handed these settings, and may read any
        moves = self.minibatches > 1 or self.old_policy == "sampler"
        centers = self.loss == "score_centering"
        moving = 'and either minibatches above 1 or old_policy = "sampler" (the ratio is 1 otherwise)'
        needs = [
            (["advantage_args"], self.advantage not in ADVANTAGES or not self.advantage_args, _OWN.format("advantage")),
            (["loss_args"], own or not self.loss_args, _OWN.format("loss")),
            (["overlong_share"], self.overlong_penalty > 0, "overlong_penalty above 0"),
            (["max_probability_shift", "drift_penalty"], own or self.loss == "masked_ratio", 'loss = "masked_ratio"'),
            (["old_policy"], self.loss not in _RATIO_TO_SAMPLER, "a loss other than masked_ratio and score_centering"),
            (["clip_low", "clip_high"], own or (self.loss in ("ppo", "gspo") and moves), f"ppo or gspo, {moving}"),
            (["min_ratio"], own or centers, 'loss = "score_centering"'),
            (["max_ratio"], own or centers or (self.loss == "cispo" and moves), f"score_centering, or cispo {moving}"),
            (["correction_level", "correction_max"], self.correction != "none", "a correction"),
            (["correction_min"], self.correction == "mask", 'correction = "mask"'),
        ]
        for keys, acts, need in needs:
            for key in keys:
                if key in self.model_fields_set and not acts:
                    raise ValueError(f"{key} would have no effect: it needs {need}. Set that, or remove {key}.")
