"""`[sft]`."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from contracts.config.section import Section

TRAINER_OVERRIDES = ("lr", "schedule", "warmup_steps", "min_lr")


class SftConfig(Section):
    path: str | None = Field(default=None, min_length=1)
    """A JSONL or Parquet file, or a Hub data set, with `messages` (and `tools`), or with `prompt` and `completion`."""
    subset: str | None = None
    """Of a Hub data set."""
    split: str = "train"
    """Of a Hub data set."""
    function: str | None = None
    """In place of `path`: a function that yields such rows, the same at every start, as "module:function"."""
    args: dict[str, Any] = {}
    """Keyword arguments of `function`."""
    steps: PositiveInt | None = None
    """Steps on demonstrations, after which `rl train` goes on with RL up to `max_steps`. By default, all steps."""
    batch_size: int | None = Field(default=None, ge=1, le=2**20)
    """Demonstrations in a step. By default, `orchestrator.batch_size`."""
    lr: NonNegativeFloat | None = None
    """Overrides `trainer.lr` in these steps."""
    schedule: Literal["constant", "linear", "cosine"] | None = None
    """Overrides `trainer.schedule`. Each of the two phases runs through its own schedule."""
    warmup_steps: NonNegativeInt | None = None
    """Overrides `trainer.warmup_steps`."""
    min_lr: NonNegativeFloat | None = None
    """Overrides `trainer.min_lr`."""
    held_out: NonNegativeInt | None = None
    """Rows that are never trained on, and give the held-out loss. By default a twentieth, and at most 256."""
    eval_interval: PositiveInt | None = None
    """Steps between held-out losses. There is always one before the first step and one after the last."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Arguments of the chat template, for rows with none of their own. By default, those of `orchestrator.sampling`."""

    @model_validator(mode="after")
    def _every_key_acts(self) -> Self:
        if (self.path is None) == (self.function is None):
            raise ValueError('give either path or function, as in path = "demonstrations.jsonl".')
        for key in ("args",) if self.path else ("subset", "split"):
            if key in self.model_fields_set:
                raise ValueError(f"{key} has no effect with {'path' if self.path else 'function'}. Remove it.")
        if self.eval_interval and self.held_out == 0:
            raise ValueError("eval_interval has no effect with held_out = 0. Remove one of them.")
        return self
