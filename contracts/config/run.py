"""The top of the config."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from contracts.config.cluster import ClusterConfig
from contracts.config.inference import InferenceConfig
from contracts.config.keep import KeepConfig
from contracts.config.limits import LimitsConfig
from contracts.config.model import ModelConfig
from contracts.config.monitoring import LogConfig, TrackersConfig
from contracts.config.orchestrator import OrchestratorConfig, host_and_port
from contracts.config.section import Section
from contracts.config.sft import TRAINER_OVERRIDES, SftConfig
from contracts.config.trainer import CheckpointConfig, TrainerConfig
from contracts.config.weights import WeightsConfig


def _usable_folder(path: Path) -> Path:
    if drive := re.match(r"([A-Za-z]):[/\\]", str(path)):
        raise ValueError(f"this is a Windows drive. Under WSL, start it with /mnt/{drive[1].lower()}/ instead.")
    return path


class Config(Section):
    output_dir: Annotated[Path, Field(strict=False), AfterValidator(_usable_folder)]
    """The run folder. Starting again with the same folder resumes the run."""
    max_steps: PositiveInt | None = None
    """Steps to train. Left out, the run goes on until `orchestrator.max_epochs`, or until it is stopped."""
    seed: NonNegativeInt = 0
    """Seeds the order of examples, and sampling."""
    stall_timeout_s: PositiveFloat = 3600
    """How long one part waits for another's next batch or weights before it exits with an error."""
    model: ModelConfig
    sft: SftConfig | None = None
    """With this table, the run begins with [supervised steps on demonstrations](sft.md)."""
    orchestrator: OrchestratorConfig = OrchestratorConfig()
    inference: InferenceConfig = InferenceConfig()
    trainer: TrainerConfig = TrainerConfig()
    weights: WeightsConfig = WeightsConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    keep: KeepConfig = KeepConfig()
    limits: LimitsConfig = LimitsConfig()
    log: LogConfig = LogConfig()
    trackers: TrackersConfig = TrackersConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="before")
    @classmethod
    def _dapo_samples_dynamically(cls, values: Any) -> Any:
        match values:
            case {"trainer": {"algorithm": {"preset": "dapo"}}, "orchestrator": dict(orchestrator)}:
                return {**values, "orchestrator": {"dynamic_sampling": True, **orchestrator}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _seed_reaches_a_random_model(cls, values: Any) -> Any:
        match values:
            case {"seed": int(seed), "model": {"random": dict(shape)} as model} if seed > 0:
                return {**values, "model": {**model, "random": {"seed": seed, **shape}}}
        return values

    @model_validator(mode="after")
    def _phases_have_ends(self) -> Self:
        if not (sft := self.sft):
            return self
        if not (sft.steps or self.max_steps):
            raise ValueError("sft needs to know where it ends. Set max_steps, or sft.steps if RL is to follow.")
        if sft.steps and not self.orchestrator.env:
            if (self.max_steps or 0) > sft.steps:
                raise ValueError("max_steps is above sft.steps, and no environment follows. Add one, or remove either.")
            self.__dict__["max_steps"] = self.sft_steps
        if sft.min_lr and (self.sft_trainer.schedule == "constant" or sft.min_lr > self.sft_trainer.lr):
            raise ValueError('sft.min_lr is where the rate falls to. Keep it below lr, and set schedule = "cosine".')
        if self.orchestrator.env and self.trainer.lora and self.trainer.algorithm.kl_weight:
            raise ValueError(
                "trainer.algorithm.kl_weight would pull a LoRA run back to the model before [sft]. Run `rl sft`, "
                "merge its adapter with `rl export`, and name that as the model of a run without [sft]."
            )
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.orchestrator.min_chunk_groups and (setting := self.trainer.algorithm.needs_whole_batch):
            raise ValueError(
                f"{setting} needs the whole batch, so it can't stream. "
                "Remove orchestrator.min_chunk_groups, or change that setting."
            )
        if self.trainer.schedule != "constant" and self.max_steps is None:
            raise ValueError("trainer.schedule needs max_steps to know where it ends. Set max_steps.")
        return self

    @model_validator(mode="after")
    def _joining_has_a_port(self) -> Self:
        orchestrator, inference, slurm = self.orchestrator, self.inference, self.cluster.slurm
        needs_port = {
            "orchestrator.tls": orchestrator.tls,
            "inference.joined_only": inference.joined_only,
            "cluster.slurm.worker_nodes": slurm and slurm.worker_nodes,
            "an environment's joined_only": any(
                env.joined_only for env in orchestrator.env + orchestrator.evaluated_envs
            ),
        }
        if not orchestrator.listen and (key := next(filter(needs_port.get, needs_port), None)):
            raise ValueError(f'{key} needs a port to join. Set orchestrator.listen = "0.0.0.0:7000", or remove it.')
        if inference.joined_only and inference.urls:
            raise ValueError("inference.urls names servers, and inference.joined_only says there are none. Remove one.")
        if slurm and slurm.worker_partition and not slurm.worker_nodes:
            raise ValueError("cluster.slurm.worker_partition is for worker_nodes. Set those, or remove it.")
        if orchestrator.listen and not inference.urls and "host" not in inference.model_fields_set:
            # Workers that join have to reach the run's own server. Past `model_fields_set`, as it was not written.
            self.__dict__["inference"] = reachable = inference.model_copy()
            reachable.__dict__["host"] = host_and_port(orchestrator.listen)[0]
        return self

    @model_validator(mode="after")
    def _what_is_kept_is_made(self) -> Self:
        keep, interval, evaluation = self.keep, self.checkpoint.interval, self.orchestrator.eval
        if keep.checkpoint_every and keep.checkpoint_every % interval:
            raise ValueError(
                f"keep.checkpoint_every counts steps. Make it a multiple of checkpoint.interval, {interval}."
            )
        if keep.checkpoint_every and keep.checkpoints == "all":
            raise ValueError('keep.checkpoint_every has no effect with keep.checkpoints = "all". Remove one of them.')
        if keep.best_weights and not (evaluation and evaluation.hold_version):
            raise ValueError(
                "keep.best_weights goes by evaluations of one version each. "
                "Add [orchestrator.eval], with hold_version on, or remove it."
            )
        return self

    @property
    def starts_server(self) -> bool:
        """Supervised steps alone need none."""
        return not (self.inference.urls or self.inference.joined_only or (self.sft and not self.orchestrator.env))

    @property
    def publishes_patches(self) -> bool:
        """An adapter is always published whole."""
        return self.weights.transfer == "patches" and not self.trainer.lora

    @property
    def sft_steps(self) -> int:
        """The steps up to this one train on demonstrations."""
        return min(filter(None, (self.sft.steps, self.max_steps))) if self.sft else 0

    @property
    def sft_trainer(self) -> TrainerConfig:
        """`trainer`, as it holds in those steps."""
        given = {key: value for key in TRAINER_OVERRIDES if (value := getattr(self.sft, key, None)) is not None}
        return self.trainer.model_copy(update=given)

    def as_written(self) -> dict[str, Any]:
        """The keys that were given. Validating them again gives an equal config."""
        return self.model_dump(mode="json", exclude_unset=True)

    def as_json(self) -> str:
        """Those keys as a file that `load_config` reads."""
        return json.dumps(self.as_written(), indent=2) + "\n"
