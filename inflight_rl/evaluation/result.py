"""What an evaluation returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inflight_rl.data.demonstrations import Demonstrations


@dataclass(frozen=True)
class Evaluation:
    step: int | None  # None for an endpoint, since only its owner knows what it serves
    figures: dict[str, dict[str, Any]]  # by environment, as `rl eval --json` prints them
    transcripts: Path  # JSON lines
    demonstrations: Demonstrations | None = None  # if there are any, the figures are of training examples

    @property
    def rewards(self) -> dict[str, float]:
        """The mean, by environment."""
        return {name: figures["reward"] for name, figures in self.figures.items()}

    @property
    def left_out(self) -> dict[str, float]:
        """The share of rollouts that each mean leaves out, since they failed or timed out."""
        return {name: figures["left_out_share"] for name, figures in self.figures.items()}
