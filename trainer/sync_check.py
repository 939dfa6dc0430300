"""Stops a run whose server does not serve the weights that it claims to.

Fresh tokens were sampled by the very version that the trainer holds, so only rounding may part the two. Stale tokens
may differ by as much as the policy has moved, so only a gap that is huge and lasts counts against them.
"""

from dataclasses import dataclass

import numpy as np

from contracts.config import Config
from inflight_common.errors import RunError
from trainer.layout.paths import Array

_MIN_TOKENS = 32
_MAX_TOKEN_GAP = 2.0  # a mixture of experts that routes one token otherwise must not decide the mean
_STALE_FACTOR = 5
_STALE_STEPS = 20
_LOOSEN = "If the gap is expected, as with a quantised server, raise trainer.max_logprob_gap."


@dataclass(frozen=True)
class LogprobGap:
    total: float = 0.0
    tokens: int = 0

    @staticmethod
    def distance(gaps: Array, temperature: float) -> float:
        """A low temperature magnifies rounding in the logits, so that is undone."""
        return float(np.minimum(np.nan_to_num(gaps) * min(temperature, 1), _MAX_TOKEN_GAP).sum())

    @property
    def mean(self) -> float:
        return self.total / self.tokens


class WeightSyncCheck:
    def __init__(self, config: Config) -> None:
        self._limit, self._model = config.trainer.max_logprob_gap, config.model.name
        self._fresh = LogprobGap()
        self._has_matched = False
        self._stale_steps = 0

    def check(self, step: int, fresh: LogprobGap, stale: LogprobGap) -> None:
        self._fresh = LogprobGap(self._fresh.total + fresh.total, self._fresh.tokens + fresh.tokens)
        if self._fresh.tokens >= _MIN_TOKENS:
            if self._fresh.mean > self._limit:
                raise RunError(
                    f"at step {step} the server's log-probabilities differ from the trainer's by "
                    f"{self._fresh.mean:.2f} a token, though both claim the same version. {self._cause(step)} {_LOOSEN}"
                )
            self._fresh, self._has_matched, self._stale_steps = LogprobGap(), True, 0
        elif stale.tokens:
            self._stale_steps = self._stale_steps + 1 if stale.mean > _STALE_FACTOR * self._limit else 0
            if self._stale_steps >= _STALE_STEPS:
                raise RunError(
                    f"for {_STALE_STEPS} steps the server's log-probabilities have been far from the trainer's, now by "
                    f"{stale.mean:.2f} a token. Either the weight sync is dead (see the server's log), or the policy "
                    f"moves too fast to learn from stale rollouts: lower trainer.lr or orchestrator.max_staleness. "
                    f"{_LOOSEN}"
                )

    def _cause(self, step: int) -> str:
        wrong = (
            f"runs another model or tokenizer than {self._model}, or leaves the temperature out "
            "(vLLM needs --logprobs-mode processed_logprobs)"
        )
        dead = "is not loading the published weights or adapter: the weight sync is dead. See its log"
        if step == 1:
            return f"The server {wrong}."
        return f"They agreed before, so the server {dead}." if self._has_matched else f"The server {wrong}, or {dead}."
