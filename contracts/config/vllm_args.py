"""`inference.vllm.args` as vLLM reads them, and the changes to the model's config that the trainer has to make too."""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from inflight_common.errors import ConfigError

_POSITION_KEYS = ("max_position_embeddings", "rope_parameters")
# vLLM fixes the frequencies of the other types when it starts, and transformers anew for each input.
_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
_EXAMPLE = (
    '{"max_position_embeddings": 131072, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1000000, '
    '"factor": 4.0, "original_max_position_embeddings": 32768}}'
)


class Option(NamedTuple):
    flag: str  # as given, perhaps abbreviated, with dashes for underscores
    value: Any  # JSON is parsed, and `--flag.a.b 1` gives {"a": {"b": 1}}

    def means(self, flag: str) -> bool:
        """vLLM takes any unambiguous start of a name."""
        return flag == self.flag or (self.flag.startswith("--") and flag.startswith(self.flag))


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[a-zA-Z]", word))


def options(words: Sequence[str]) -> Iterator[Option]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if is_flag(word):
            name, joined, text = word.partition("=")
            flag, *fields = name.partition(" ")[0].split(".")
            value: Any = text if joined or is_flag(following) else following
            with suppress(ValueError):
                value = json.loads(value)
            for field in reversed(fields):
                value = {field: value}
            yield Option(flag.replace("_", "-"), value)


def read_overrides(words: Sequence[str]) -> dict[str, Any]:
    """The value of --hf-overrides. Raises ValueError unless vLLM and transformers would make one model of it."""
    given = [option.value for option in options(words) if option.means("--hf-overrides")]
    if not given:
        return {}
    if len(given) > 1 or not isinstance(overrides := given[0], dict):
        raise ValueError(f"give --hf-overrides once, with one JSON object, such as '{_EXAMPLE}'.")
    nested = isinstance(overrides.get("text_config"), dict) and len(overrides) == 1
    changes = overrides["text_config"] if nested else overrides
    if others := sorted(changes.keys() - set(_POSITION_KEYS)):
        raise ValueError(
            f"--hf-overrides may set only {' and '.join(_POSITION_KEYS)}, as in '{_EXAMPLE}'. "
            f"To change {others[0]}, edit config.json in a copy of the model."
        )
    if type(changes.get("max_position_embeddings", 1)) is not int:
        raise ValueError("max_position_embeddings in --hf-overrides must be a whole number.")
    if "rope_parameters" in changes:
        rope = changes["rope_parameters"]
        if not isinstance(rope, dict) or rope.get("rope_type") not in _ROPE_TYPES:
            raise ValueError(f"rope_parameters in --hf-overrides needs a rope_type of {', '.join(_ROPE_TYPES)}.")
        if not nested and "rope_theta" not in rope:
            raise ValueError(
                "rope_parameters in --hf-overrides replaces the model's own, and vLLM would take a rope_theta of "
                "10000. Add the rope_theta of the model's config.json to it."
            )
    return overrides


def apply_overrides(settings: Any, overrides: Mapping[str, Any]) -> None:
    """Change a transformers config as vLLM does: a value replaces the old one, but under `text_config` it is merged."""
    for key, value in copy.deepcopy(dict(overrides)).items():
        if not hasattr(settings, key) or (key == "text_config" and not settings.text_config):
            raise ConfigError(
                f"inference.vllm.args: --hf-overrides sets {key}, which the model's config lacks. "
                "Put the overrides under text_config if its config.json has that, and otherwise not."
            )
        if key != "text_config":
            setattr(settings, key, value)
            continue
        for name, change in value.items():
            old = getattr(settings.text_config, name, None)
            setattr(settings.text_config, name, old | change if isinstance(old, dict) else change)
