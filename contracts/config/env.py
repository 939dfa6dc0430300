"""`[[orchestrator.env]]`, and how it samples."""

import os
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from contracts.config.scheduling import LaneConfig
from contracts.config.section import Section, ServerUrl
from contracts.config.venv import VenvConfig
from contracts.tasksets import VERIFIERS_V1


class SamplingConfig(Section):
    max_tokens: PositiveInt | None = None
    """The most tokens sampled in one call. By default, whatever the context has room for."""
    temperature: NonNegativeFloat = 1.0
    """0, greedy decoding, is for evaluation only."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest tokens that have this much of the probability. In training, it needs a `top_k`."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. In training, at most 128."""
    stop: list[str] = []
    """Strings that end a call."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments of the chat template, such as `enable_thinking`."""
    separate_reasoning: bool = False
    """Move a reply's thinking out of its `content`, into `reasoning`. By default, finished thinking stays in the text,
    between its tags, where format rewards look for it."""

    def overlaid(self, other: "SamplingConfig") -> Self:
        """These settings, but for the keys that `other` gives."""
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})


class TeacherConfig(Section):
    url: ServerUrl
    """A running server, as http://host:port/v1, whose model has the student's vocabulary."""
    weight: PositiveFloat = 1
    """Each token's advantage gains this times the teacher's log-probability less the student's."""
    api_key_env: str | None = None
    """The environment variable that holds its key. By default, it gets the run's key."""

    def key(self, default: str) -> str:
        return os.environ.get(self.api_key_env, "") if self.api_key_env else default


class EnvConfig(LaneConfig):
    id: str = Field(min_length=1)
    """An entry point in the group `inflight_rl.envs`, or a module with `load_environment`."""
    name: str | None = Field(default=None, min_length=1)
    """Its name in metrics and batches. Defaults to the id; one id may be listed twice under two names."""
    args: dict[str, Any] = {}
    """Keyword arguments of `load_environment`. Text may hold `${NAME}`, an environment variable."""
    venv: VenvConfig | None = None
    """Run it in a virtual environment of its own, which uv builds."""
    sampling: SamplingConfig = SamplingConfig()
    """Overrides keys of `orchestrator.sampling`."""
    teacher: TeacherConfig | None = None
    """Distil from this model, on the environment's own rollouts."""
    score: bool = True
    """If false, training rollouts are not scored, and only the teacher is learned from."""
    eval_metric: str | None = None
    """The reward component that evaluations report, where the reward means nothing outside its group."""
    max_turns: PositiveInt | None = None
    """The most calls in a rollout; one that asks for more ends as truncated, and is scored. Default: `limits.turns`."""
    workers: PositiveInt = 1
    """Worker processes."""
    joined_only: bool = False
    """Run its rollouts only on [hosts that join](joining.md). The orchestrator's host still loads it."""
    threads: bool = True
    """Run synchronous reward functions and tools on threads. Turn it off for code that is not thread-safe."""
    rollout_timeout_s: PositiveFloat | None = None
    """Overrides `orchestrator.rollout_timeout_s`."""
    scoring_timeout_s: PositiveFloat = 300
    """The longest that one attempt at scoring may take."""
    timeout_reward: float | None = None
    """The reward of a rollout that misses either deadline, at once and in evaluations too. It replaces `on_timeout`."""
    on_timeout: Literal["penalize", "resample"] = "penalize"
    """What follows when a training rollout or its scoring is late. "penalize" tries again with the same replies; if
    late again, it gets 0, or its group's lowest reward if that is less. "resample" draws new replies."""
    outage_timeout_s: NonNegativeFloat | None = None
    """How long to wait for a judge or server of the environment that is down. Default: `inference.outage_timeout_s`."""
    on_failure: Literal["stop", "set_aside"] = "stop"
    """When it keeps failing, or its outage lasts: stop the run, or give its places to the other environments."""
    max_concurrent_scoring: PositiveInt | None = None
    """The most scorings at once, to spare a judge."""

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def stays_local(self) -> str | None:
        """Why no host that joins can run it."""
        if self.id == "python":
            return "it was handed over as a Python object"
        return "its max_concurrent_scoring can't be shared among hosts" if self.max_concurrent_scoring else None

    @property
    def own_venv(self) -> VenvConfig | None:
        """A verifiers v1 taskset always has one, since it can't be installed beside our verifiers."""
        if self.id != "verifiers-v1" or not (isinstance(package := self.args.get("taskset"), str) and package):
            return self.venv
        given = self.venv.model_dump() if self.venv else {}
        return VenvConfig.model_validate(given | {"install": [*given.get("install", []), VERIFIERS_V1, package]})

    @model_validator(mode="after")
    def _each_worker_may_score(self) -> Self:
        if self.max_concurrent_scoring and self.max_concurrent_scoring < self.workers:
            raise ValueError(f"max_concurrent_scoring is shared among workers. Raise it to {self.workers} or more.")
        return self

    @model_validator(mode="after")
    def _some_host_can_run_it(self) -> Self:
        if self.joined_only and self.stays_local:
            raise ValueError(f"joined_only leaves no host to run it, since {self.stays_local}. Remove it.")
        return self

    @model_validator(mode="after")
    def _timeouts_have_one_rule(self) -> Self:
        if self.timeout_reward is not None and self.on_timeout == "resample":
            raise ValueError('timeout_reward scores a late rollout, and on_timeout = "resample" drops it. Remove one.')
        return self

    @model_validator(mode="after")
    def _something_is_learned(self) -> Self:
        if not self.score and not self.teacher:
            raise ValueError("with score = false and no teacher there is nothing to learn from. Set one of them.")
        if not self.score and self.timeout_reward is not None:
            raise ValueError("timeout_reward is a reward, and score = false gives none. Remove one of them.")
        if not self.score and self.pools:
            raise ValueError("pools sort examples by reward, and score = false gives none. Remove one of them.")
        return self
