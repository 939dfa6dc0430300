"""What a model's small files say about how vLLM has to be started."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from contracts.config.model import ModelConfig

_HUB_TIMEOUT_S = 10
# The first whose mark is in the template.
_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "[TOOL_CALLS]": "mistral",
    "<|channel|>": "openai",
    "Environment: ipython": "llama3_json",
}
_DEFAULT_TOOL_PARSER = "hermes"  # JSON between <tool_call> tags, as Qwen2.5, Qwen3 and SmolLM3 write it


def _read_file(model: ModelConfig, name: str) -> str | None:
    """None if it can't be had. vLLM names the trouble if it needs the file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(OSError, ValueError, EntryNotFoundError):
        if Path(model.name).is_dir():
            return Path(model.name, name).read_text(errors="replace")
        return Path(hf_hub_download(model.name, name, etag_timeout=_HUB_TIMEOUT_S)).read_text(errors="replace")
    return None


def _read_json(model: ModelConfig, name: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(_read_file(model, name) or ""), dict):
            return found
    return {}


def generation_config(model: ModelConfig, scratch: Path) -> str:
    """The value of `--generation-config` that leaves out the model's own sampling defaults.

    Even under "vllm", some models mask their `suppress_tokens`, which the trainer doesn't. They get a file of ours.
    """
    settings = _read_json(model, "generation_config.json")
    if not settings.get("suppress_tokens"):
        return "vllm"
    tokens = {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}
    (scratch / "generation_config.json").write_text(json.dumps(tokens))
    return str(scratch)


def guess_tool_parser(model: ModelConfig) -> str:
    """Which of vLLM's parsers reads the model's tool calls. The chat template shows how the model writes them."""
    template = _template_text(model)
    return next((parser for mark, parser in _TOOL_PARSERS.items() if mark in template), _DEFAULT_TOOL_PARSER)


def _template_text(model: ModelConfig) -> str:
    if model.chat_template:
        return Path(model.chat_template).read_text(errors="replace")
    template = _read_file(model, "chat_template.jinja")  # older models keep it in the tokenizer's config
    return template or str(_read_json(model, "tokenizer_config.json").get("chat_template", ""))
