"""The top of the config."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from contracts.config.cluster import ClusterConfig
from contracts.config.inference import InferenceConfig
from contracts.config.model import ModelConfig
from contracts.config.orchestrator import OrchestratorConfig
from contracts.config.section import Section
from contracts.config.trainer import CheckpointConfig, TrainerConfig

Kept = PositiveInt | Literal["all"]


class KeepConfig(Section):
    checkpoints: Kept = 2
    """The newest N checkpoints stay, or "all"."""
    weights: Kept = 2
    """The newest N published weights stay, or "all". So do those that a server or an evaluation still needs."""
    batches: Kept = "all"
    """The newest N batches stay, or "all". So do those that a replay from a kept checkpoint needs."""


class Config(Section):
    output_dir: Annotated[Path, Field(strict=False)]
    """The run folder. Starting again with the same folder resumes the run."""
    max_steps: PositiveInt | None = None
    """Steps to train. Left out, the run goes on until `orchestrator.max_epochs`, or until it is stopped."""
    seed: NonNegativeInt = 0
    """Seeds the order of examples, and sampling."""
    stall_timeout_s: PositiveFloat = 3600
    """How long one part waits for another's next batch or weights before it exits with an error."""
    model: ModelConfig
    orchestrator: OrchestratorConfig = OrchestratorConfig()
    inference: InferenceConfig = InferenceConfig()
    trainer: TrainerConfig = TrainerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    keep: KeepConfig = KeepConfig()
    cluster: ClusterConfig = ClusterConfig()

    def as_written(self) -> dict[str, Any]:
        """The keys that were given. Validating them again gives an equal config."""
        return self.model_dump(mode="json", exclude_unset=True)
