"""Which of vLLM's tool parsers reads a model's tool calls. The chat template shows how the model writes them."""

from pathlib import Path

from contracts.config.model import ModelConfig
from inference.vllm.model_files import read_model_file, read_model_json

# The first whose mark is in the template.
_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "[TOOL_CALLS]": "mistral",
    "<|channel|>": "openai",
    "Environment: ipython": "llama3_json",
}
_DEFAULT = "hermes"  # JSON between <tool_call> tags, as Qwen2.5, Qwen3 and SmolLM3 write it


def guess_tool_parser(model: ModelConfig) -> str:
    template = _template_text(model)
    return next((parser for mark, parser in _PARSERS.items() if mark in template), _DEFAULT)


def _template_text(model: ModelConfig) -> str:
    if model.chat_template:
        return Path(model.chat_template).read_text(errors="replace")
    template = read_model_file(model, "chat_template.jinja")  # older models keep it in the tokenizer's config
    return template or str(read_model_json(model, "tokenizer_config.json").get("chat_template", ""))
