"""`[model]`, and its check before anything heavy is imported."""

import os
from pathlib import Path

from pydantic import Field, PositiveInt, field_serializer, field_validator

from contracts.config.section import Section
from inflight_common.errors import ConfigError
from inflight_common.hub import check_model_name

SHIPPED_TEMPLATES = {path.stem: str(path) for path in Path(__file__).parent.glob("chat_templates/*.jinja")}


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A Hugging Face causal language model: a hub name or a folder."""
    max_seq_len: PositiveInt = 2048
    """The most tokens in one call, prompt and completion together."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template, or "smollm2-tools", which is SmolLM2's with
    tools added."""

    @field_validator("chat_template")
    @classmethod
    def _shipped_template_as_path(cls, template: str | None) -> str | None:
        return SHIPPED_TEMPLATES.get(template or "", template)

    @field_serializer("chat_template")
    def _shipped_template_by_name(self, template: str | None) -> str | None:
        """Its path would tie a saved config to one installation."""
        return next((name for name, path in SHIPPED_TEMPLATES.items() if path == template), template)


def check_model(model: ModelConfig) -> None:
    if model.chat_template and not os.path.isfile(model.chat_template):  # noqa: PTH113, Path's raises for a long name
        raise ConfigError(
            f"model.chat_template: there is no file {model.chat_template!r:.80}. Give a Jinja file's path, "
            f"or the name of a template that we ship: {', '.join(SHIPPED_TEMPLATES)}."
        )
    check_model_name(model.name)
