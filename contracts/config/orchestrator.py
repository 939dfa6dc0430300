"""`[orchestrator]`."""

from collections import Counter
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from contracts.config.curriculum import SHARE_LIMITS
from contracts.config.env import EnvConfig, SamplingConfig
from contracts.config.scheduling import SchedulingConfig
from contracts.config.section import Section
from contracts.limits import MOST_TOP_K

_TRAINING_ONLY = {"weight", "rollouts_per_example", "pools", "dynamic_sampling", "teacher", "score", "on_timeout"}


class EvalConfig(Section):
    interval: PositiveInt | None = None
    """Steps between evaluations. There is always one before step 1 and one at the end."""
    num_examples: PositiveInt | None = None
    """The first N held-out examples of each environment. By default, all."""
    rollouts_per_example: PositiveInt = 1
    """Rollouts of each example; pass@k is reported for k up to this."""
    pass_reward: float = 1.0
    """The reward from which a rollout counts as passed."""
    sampling: SamplingConfig = SamplingConfig()
    """Overrides keys of each environment's sampling."""
    env: list[EnvConfig] = []
    """Environments to evaluate on. By default, those that are trained on. Keys that only concern training, such as
    `weight` and `teacher`, are refused here."""
    hold_version: bool = True
    """Hold servers at the version under evaluation. If false, no update waits, and the range of versions is shown."""


class TlsConfig(Section):
    certificate_file: str
    """A PEM file with the port's certificate, and any that lead to its authority."""
    key_file: str
    """A PEM file with its private key."""


def host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and not parts.username:
            return parts.hostname, parts.port
    raise ValueError(f'{address!r:.80} is no address to listen on. Write it as host:port, such as "0.0.0.0:7000".')


class OrchestratorConfig(SchedulingConfig):
    rollout_timeout_s: PositiveFloat = 600
    """A rollout that takes longer is cancelled. Its environment's `on_timeout` says what follows."""
    max_failed_groups: PositiveInt = 8
    """This many failed groups in a row stop the run. An environment that has worked gets a minute to recover."""
    sampling: SamplingConfig = SamplingConfig()
    """How replies are sampled, in every environment that does not say otherwise."""
    eval: EvalConfig | None = None
    """With this table, the run is evaluated on each environment's held-out examples."""
    env: list[EnvConfig] = []
    """One such table for each environment to train on."""
    listen: str | None = None
    """As "host:port": where [servers and workers on other hosts join](joining.md). By default, none can."""
    tls: TlsConfig | None = None
    """With this table, that port speaks TLS, and is joined with https."""

    @field_validator("listen")
    @classmethod
    def _is_an_address(cls, listen: str | None) -> str | None:
        if listen is not None:
            host_and_port(listen)
        return listen

    @property
    def evaluated_envs(self) -> list[EnvConfig]:
        return (self.eval.env or self.env) if self.eval else []

    def holds_out(self, env: EnvConfig) -> bool:
        """Whether an environment that splits its own rows must keep some from training. One id may be listed twice."""
        return any(each.id == env.id for each in self.evaluated_envs)

    def sampling_of(self, env: EnvConfig) -> SamplingConfig:
        return self.sampling.overlaid(env.sampling)

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        for envs in (self.env, self.eval.env if self.eval else []):
            for label, count in Counter(env.label for env in envs).items():
                if count > 1:
                    raise ValueError(f'{count} environments are named "{label}". Give each its own `name`.')
        return self

    @model_validator(mode="after")
    def _environments_fit(self) -> Self:
        self.check_lanes({env.label: env for env in self.env})
        for env in self.env:
            if not env.score and self.filters(env):
                raise ValueError(f'dynamic_sampling needs rewards, and "{env.label}" has score = false. Unset one.')
        for env in self.eval.env if self.eval else []:
            if unused := sorted(env.model_fields_set & (_TRAINING_ONLY | SHARE_LIMITS)):
                raise ValueError(f'{unused[0]} has no effect on "{env.label}", which is only evaluated. Remove it.')
        return self

    @model_validator(mode="after")
    def _trainer_can_match_the_sampling(self) -> Self:
        for sampling in (self.sampling, *map(self.sampling_of, self.env)):
            if (sampling.top_p < 1 and not sampling.top_k) or (sampling.top_k or 0) > MOST_TOP_K:
                raise ValueError(
                    f"sampling.top_p and top_k would bias the gradient, unless a top_k of at most {MOST_TOP_K} lets "
                    "the server list the tokens that it kept. Set top_k = 20, or move both to "
                    "orchestrator.eval.sampling."
                )
            if sampling.temperature < 0.01:  # vLLM raises anything lower to this, which the trainer wouldn't know
                raise ValueError(
                    "sampling.temperature must be at least 0.01 for training, or a group's rollouts are all alike. "
                    "Greedy decoding belongs in orchestrator.eval.sampling."
                )
        return self
