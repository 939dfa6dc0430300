"""What a model's small files say about how vLLM has to be started."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from contracts.config.model import ModelConfig

_HUB_TIMEOUT_S = 10


def read_model_file(model: ModelConfig, name: str) -> str | None:
    """None if it can't be had. vLLM names the trouble if it needs the file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(OSError, ValueError, EntryNotFoundError):
        if Path(model.name).is_dir():
            return Path(model.name, name).read_text(errors="replace")
        return Path(hf_hub_download(model.name, name, etag_timeout=_HUB_TIMEOUT_S)).read_text(errors="replace")
    return None


def read_model_json(model: ModelConfig, name: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(read_model_file(model, name) or ""), dict):
            return found
    return {}


def replacement_generation_config(model: ModelConfig) -> dict[str, Any] | None:
    """Even under `--generation-config vllm`, some models mask their `suppress_tokens`, which the trainer doesn't."""
    settings = read_model_json(model, "generation_config.json")
    if not settings.get("suppress_tokens"):
        return None
    return {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}
