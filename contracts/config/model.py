"""`[model]`, and its check before anything heavy is imported."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_serializer, field_validator, model_validator

from contracts.config.section import Section
from inflight_common.errors import ConfigError
from inflight_common.hub import check_model_name
from inflight_common.random_model import RandomModel

SHIPPED_TEMPLATES = {path.stem: str(path) for path in Path(__file__).parent.glob("chat_templates/*.jinja")}


class RandomModelConfig(Section):
    layers: int = Field(default=4, ge=1, le=64)
    """Transformer layers, of Qwen3's kind."""
    hidden_size: int = Field(default=128, ge=8, le=2048)
    """The width of the model."""
    heads: PositiveInt = 4
    """Attention heads."""
    intermediate_size: int | None = Field(default=None, ge=1, le=8192)
    """The width of the feed-forward layers. By default, twice `hidden_size`."""
    rope_theta: int = Field(default=10_000, ge=2, le=10**9)
    """The base of the rotary positions. With short texts, one near their length tells positions apart sooner."""
    tokens: list[Annotated[str, Field(pattern=r"^[\x00-\x7f]{2,}$")]] = []
    """ASCII texts of two characters or more that each become one token, such as a task's fixed instruction."""
    seed: NonNegativeInt | None = None
    """Seeds the weights. By default, the run's `seed`."""

    @property
    def model(self) -> RandomModel:
        inner = self.intermediate_size or 2 * self.hidden_size
        return RandomModel(
            self.layers, self.hidden_size, self.heads, inner, self.rope_theta, self.seed or 0, tuple(self.tokens)
        )

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.hidden_size % (2 * self.heads):
            raise ValueError(f"hidden_size must be a multiple of twice the heads, {2 * self.heads}. Change one.")
        return self


class ModelConfig(Section):
    name: str = Field(default="", min_length=1)
    """A Hugging Face causal language model: a hub name or a folder. It is required, unless `random` is given."""
    random: RandomModelConfig | None = None
    """In place of `name`: a model of this shape with random weights, whose tokens are bytes and a few tags."""
    max_seq_len: PositiveInt = 2048
    """The most tokens in one call, prompt and completion together."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template, or "smollm2-tools", which is SmolLM2's with
    tools added."""
    image_options: dict[str, Any] = {}
    """Settings for the model's image processor, such as `{ do_image_splitting = false }` for SmolVLM."""

    @model_validator(mode="after")
    def _is_named_once(self) -> Self:
        if not (self.name or self.random):
            raise ValueError('name is missing. Add name = "HuggingFaceTB/SmolLM2-135M-Instruct".')
        if self.random and "name" in self.model_fields_set:
            raise ValueError("name and random each give a model. Remove one of them.")
        if self.random:  # past `model_fields_set`, so that a saved config holds only what was written
            self.__dict__["name"] = str(self.random.model.folder)
        return self

    @field_serializer("name")
    def _random_model_by_name(self, name: str) -> str:
        """Its path would tie a run to one home folder."""
        return self.random.model.name if self.random else name

    @field_validator("chat_template")
    @classmethod
    def _shipped_template_as_path(cls, template: str | None) -> str | None:
        return SHIPPED_TEMPLATES.get(template or "", template)

    @field_serializer("chat_template")
    def _shipped_template_by_name(self, template: str | None) -> str | None:
        """Its path would tie a saved config to one installation."""
        return next((name for name, path in SHIPPED_TEMPLATES.items() if path == template), template)


def check_model(model: ModelConfig) -> None:
    """A random model is written now, since all that follows reads a folder."""
    if model.chat_template and not os.path.isfile(model.chat_template):  # noqa: PTH113, Path's raises for a long name
        raise ConfigError(
            f"model.chat_template: there is no file {model.chat_template!r:.80}. Give a Jinja file's path, "
            f"or the name of a template that we ship: {', '.join(SHIPPED_TEMPLATES)}."
        )
    if model.random:
        model.random.model.write()
    check_model_name(model.name)
