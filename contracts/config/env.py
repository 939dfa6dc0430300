"""`[[orchestrator.env]]`, and how it samples."""

from typing import Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from contracts.config.scheduling import LaneConfig
from contracts.config.section import Section


class SamplingConfig(Section):
    max_tokens: PositiveInt | None = None
    """The most tokens sampled in one call. By default, whatever the context has room for."""
    temperature: NonNegativeFloat = 1.0
    """0, greedy decoding, is for evaluation only."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """For evaluation only."""
    top_k: PositiveInt | None = None
    """For evaluation only."""
    stop: list[str] = []
    """Strings that end a call."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments of the chat template, such as `enable_thinking`."""

    def overlaid(self, other: "SamplingConfig") -> Self:
        """These settings, but for the keys that `other` gives."""
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})


class EnvConfig(LaneConfig):
    id: str = Field(min_length=1)
    """An entry point in the group `inflight_rl.envs`, or a module with `load_environment`."""
    name: str | None = Field(default=None, min_length=1)
    """Its name in metrics and batches. Defaults to the id; one id may be listed twice under two names."""
    args: dict[str, Any] = {}
    """Keyword arguments of `load_environment`."""
    sampling: SamplingConfig = SamplingConfig()
    """Overrides keys of `orchestrator.sampling`."""
    eval_metric: str | None = None
    """The reward component that evaluations report, where the reward means nothing outside its group."""
    workers: PositiveInt = 1
    """Worker processes."""
    rollout_timeout_s: PositiveFloat | None = None
    """Overrides `orchestrator.rollout_timeout_s`."""
    scoring_timeout_s: PositiveFloat = 300
    """The longest that one attempt at scoring may take."""
    max_concurrent_scoring: PositiveInt | None = None
    """The most scorings at once, to spare a judge."""

    @property
    def label(self) -> str:
        return self.name or self.id
