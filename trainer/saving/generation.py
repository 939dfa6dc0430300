"""`generation_config.json`, so that a saved model stops where it did in training."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def save_generation_config(generation: Any, tokenizer: Any, folder: Path, stop_ids: Iterable[int] = ()) -> None:
    """Servers end a reply at the model's end tokens and at the tokenizer's. `generate` knows only the model's."""
    generation = copy.deepcopy(generation)
    own = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    if missing := [each for each in (tokenizer.eos_token_id, *stop_ids) if each is not None and each not in own]:
        generation.eos_token_id = [each for each in dict.fromkeys([*own, *missing]) if each is not None]
    # `save_pretrained` refuses settings that many models ship with, such as a temperature without sampling.
    generation.to_json_file(folder / "generation_config.json")
