"""`generation_config.json`, so that a saved model stops where it did in training."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig
from transformers.utils import ADAPTER_CONFIG_NAME


def load_generation_config(name: Path | str) -> Any:
    """As `from_pretrained` finds it. An adapter that has none goes by its base model's."""
    try:
        return GenerationConfig.from_pretrained(name)
    except OSError:
        if (adapter := Path(name, ADAPTER_CONFIG_NAME)).is_file():
            return load_generation_config(json.loads(adapter.read_bytes())["base_model_name_or_path"])
        return GenerationConfig.from_model_config(AutoConfig.from_pretrained(name))


def save_generation_config(generation: Any, tokenizer: Any, folder: Path, stop_ids: Iterable[int] = ()) -> None:
    """Servers end a reply at the model's end tokens and at the tokenizer's. `generate` knows only the model's."""
    generation = copy.deepcopy(generation)
    own = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    if missing := [each for each in (tokenizer.eos_token_id, *stop_ids) if each is not None and each not in own]:
        generation.eos_token_id = [each for each in dict.fromkeys([*own, *missing]) if each is not None]
    # `save_pretrained` refuses settings that many models ship with, such as a temperature without sampling.
    generation.to_json_file(folder / "generation_config.json")
