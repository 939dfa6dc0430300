"""`generation_config.json`, so that a saved model stops where it did in training."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loguru import logger
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import ADAPTER_CONFIG_NAME

from contracts.config import Config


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


def name_end_tokens(source: Path, out: Path, config: Config) -> None:
    """A stop string that is one special token, and that every environment used, is an end token too."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    stops = [config.orchestrator.sampling_of(env).stop for env in config.orchestrator.env]
    tokens = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if stops and all(text in s for s in stops)}
    save_generation_config(load_generation_config(source), tokenizer, out, tokens.values())
    if others := sorted({text for each in stops for text in each} - tokens.keys()):
        logger.warning("in training, replies also ended at {}. Pass those as stop strings when you sample.", others)
