"""What stays on disk."""

from typing import Literal

from pydantic import PositiveInt

from contracts.config.section import Section

Kept = PositiveInt | Literal["all"]


class KeepConfig(Section):
    checkpoints: Kept = 2
    """The newest N checkpoints stay, or "all"."""
    weights: Kept = 2
    """The newest N published weights stay, or "all". So do those that a server or an evaluation still needs."""
    batches: Kept = "all"
    """The newest N batches stay, or "all". So do those that a replay from a kept checkpoint needs."""
