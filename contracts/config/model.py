"""`[model]`."""

from pydantic import Field, PositiveInt

from contracts.config.section import Section


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A Hugging Face causal language model: a hub name or a folder."""
    max_seq_len: PositiveInt = 2048
    """The most tokens in one call, prompt and completion together."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template."""
