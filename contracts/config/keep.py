"""What stays on disk."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from contracts.config.section import Section

Kept = PositiveInt | Literal["all"]


class KeepConfig(Section):
    checkpoints: Kept = 2
    """The newest N checkpoints stay, or "all"."""
    checkpoint_every: PositiveInt | None = None
    """The checkpoints of steps that are a multiple of this stay too. It must be a multiple of `checkpoint.interval`."""
    weights: Kept = 2
    """The newest N published weights stay, or "all". So do those that a server or an evaluation still needs."""
    best_weights: NonNegativeInt = 0
    """The N weights with the best evaluation, by the mean of its environments' rewards, stay too."""
    batches: Kept = "all"
    """The newest N batches stay, or "all". So do those that a replay from one of the newest checkpoints needs."""
    evals: Kept = "all"
    """The transcripts of the newest N evaluations stay, or "all". So do those of the best weights, and all figures."""
    set_aside: Kept = 4
    """The newest N things that were quarantined in `aside/`, as damaged or by a rewind, stay, or "all"."""
    log_mib: PositiveFloat = 128
    """A file in `logs/` that outgrows this is emptied, and its end becomes NAME.1, in place of the one before."""
