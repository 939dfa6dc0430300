"""The template that gives SmolLM2 its tools."""

from pathlib import Path

import pytest

from contracts.config.model import ModelConfig
from inflight_common.tool_calls import split_tool_calls
from testkit.tiny_model import CHAT_TEMPLATE, build_tokenizer

pytestmark = pytest.mark.quick

CONFIG = ModelConfig(name="model", chat_template="smollm2-tools")
CHAT = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": "Where?"}]


def render(messages, **options):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = Path(CONFIG.chat_template).read_text()
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def test_a_saved_config_names_it_rather_than_its_path():
    assert CONFIG.model_dump(mode="json")["chat_template"] == "smollm2-tools"


def test_without_tools_it_is_plain_chatml():
    messages = [{"role": "system", "content": "Be brief."}, *CHAT]
    assert render(messages) == render(messages, chat_template=CHAT_TEMPLATE)


def test_it_shows_tools_and_results_and_writes_calls_as_the_servers_read_them():
    function = {"name": "forecast", "arguments": {"city": "Oslo"}}
    messages = [CHAT[0], {"role": "assistant", "tool_calls": [{"function": function}]}]
    messages.append({"role": "tool", "content": "Rain."})
    tools = [{"type": "function", "function": {"name": "forecast", "description": "Of tomorrow."}}]
    text = render(messages, tools=tools)
    system, _, called, result, _ = text.split("<|im_end|>")
    assert "Of tomorrow." in system
    assert [call["function"] for call in split_tool_calls(called)[1]] == [
        {"name": "forecast", "arguments": '{"city": "Oslo"}'}
    ]
    assert "Rain." in result
