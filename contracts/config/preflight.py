"""Stops a start with an unusable `[model]` within seconds, before anything heavy is imported."""

import os

from contracts.config.model import SHIPPED_TEMPLATES, ModelConfig
from inflight_common.errors import ConfigError
from inflight_common.hub import check_model_name


def check_model(model: ModelConfig) -> None:
    if model.chat_template and not os.path.isfile(model.chat_template):  # noqa: PTH113, Path's raises for a long name
        raise ConfigError(
            f"model.chat_template: there is no file {model.chat_template!r:.80}. Give a Jinja file's path, "
            f"or the name of a template that we ship: {', '.join(SHIPPED_TEMPLATES)}."
        )
    check_model_name(model.name)
