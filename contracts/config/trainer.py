"""`[trainer]` and `[checkpoint]`."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from contracts.config.section import Section


class TrainerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """The learning rate."""
    ranks: PositiveInt = 1
    """Trainer processes on each node: one for each GPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of compute; master weights stay float32. "auto" is bfloat16 on GPUs and float32 on CPUs."""
    cpu_threads: PositiveInt | None = None
    """Threads of each rank on the CPU. By default the trainer and the server share the cores."""


class CheckpointConfig(Section):
    interval: PositiveInt = 10
    """Steps between checkpoints. The last step always gets one."""
