"""Which of vLLM's tool parsers reads a model's tool calls. The chat template shows how the model writes them."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from contracts.config.model import ModelConfig

# The first whose mark is in the template.
_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "[TOOL_CALLS]": "mistral",
    "<|channel|>": "openai",
    "Environment: ipython": "llama3_json",
}
_DEFAULT = "hermes"  # JSON between <tool_call> tags, as Qwen2.5, Qwen3 and SmolLM3 write it
_HUB_TIMEOUT_S = 10


def guess_tool_parser(model: ModelConfig) -> str:
    template = _template_text(model)
    return next((parser for mark, parser in _PARSERS.items() if mark in template), _DEFAULT)


def _template_text(model: ModelConfig) -> str:
    if model.chat_template:
        return Path(model.chat_template).read_text(errors="replace")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    download = partial(hf_hub_download, model.name, etag_timeout=_HUB_TIMEOUT_S)
    for name in ("chat_template.jinja", "tokenizer_config.json"):  # older models keep it in the second
        with suppress(OSError, ValueError, EntryNotFoundError):
            path = Path(model.name, name) if Path(model.name).is_dir() else Path(download(name))
            text = path.read_text(errors="replace")
            return text if name.endswith(".jinja") else str(json.loads(text).get("chat_template", ""))
    return ""
