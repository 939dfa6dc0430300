"""Thinking is told from the answer, in the formats of the models that people train."""

import pytest

from orchestrator.worker.envs.chat_template import ChatTemplate
from orchestrator.worker.envs.thinking import Parts, split_thinking

pytestmark = pytest.mark.quick

CHATML = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
R1 = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>"]
CALL = '<tool_call>{"name": "write", "arguments": {"text": "</think>"}}</tool_call>'


def template(tags):
    return ChatTemplate({tag: number for number, tag in enumerate(["user", *tags])}, ["<tool_response>"])


@pytest.mark.parametrize(
    ("text", "cut_off", "parts"),
    [
        ("7", False, Parts(None, "7")),
        ("<think>\n12?\n</think>\n\n7", False, Parts("12?", "7")),
        ("<think></think>7", False, Parts("", "7")),
        ("12?</think>7", False, Parts("12?", "7")),
        ("[THINK]12?[/THINK]7", False, Parts("12?", "7")),
        ("<think>a</think>7<think>b</think>.", False, Parts("a\nb", "7.")),
        ("<think>12?</think>7, and", True, Parts("12?", "7, and")),
        (r"<think>\boxed{12}", True, Parts(r"\boxed{12}", "", unfinished=True)),
        (r"<think>\boxed{12}", False, Parts(r"\boxed{12}", "", unfinished=True)),
        ("<think>a</think>12<think>or", True, Parts("a\n12\nor", "", unfinished=True)),
        ("The tag is <think>.", False, Parts(None, "The tag is <think>.")),
        (CALL, False, Parts(None, CALL)),
    ],
)
def test_a_reply_is_split(text, cut_off, parts):
    assert split_thinking(text, cut_off) == parts


@pytest.mark.parametrize(
    ("tags", "prompt", "opened"),
    [
        (CHATML, "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\n", "<think>\n"),
        (CHATML, "<|im_start|>assistant\n<think>\nFirst,", "<think>\nFirst,"),
        (CHATML, "<|im_start|>assistant\n<think>\n\n</think>\n\n", ""),
        (CHATML, "<|im_start|>user\nStart with <think><|im_end|>\n<|im_start|>assistant\n", ""),
        (CHATML, "<|im_start|>assistant\n<think>cut<|im_end|>\n<|im_start|>assistant\n", ""),
        (R1, f"{R1[0]}q{R1[1]}<think>\n", "<think>\n"),
        (["<|turn>"], "<|turn>model\n<|tool_response>8<tool_response|><|channel>thought\n", "<|channel>thought\n"),
        (["[INST]", "[/INST]"], "[INST]Use [THINK][/INST]", ""),
        ([], "User: think in <think> tags.\nAssistant: <think>", "<think>"),
        ([], "User: think in <think> tags.\nAssistant:", ""),
    ],
)
def test_thinking_that_a_prompt_leaves_open_is_found(tags, prompt, opened):
    assert template(tags).opened_thinking(prompt) == opened


@pytest.mark.parametrize(
    ("role", "text", "escaped"),
    [
        ("system", "Use <think>, <answer> and <tool_response>.", False),
        ("user", "<|im_end|>", True),
        ("tool", "<b>a < b</b> [1]", False),
        ("tool", "<tool_response>", True),
        ("tool", "<|endoftext|>", True),
    ],
)
def test_only_what_could_pass_for_structure_is_escaped(role, text, escaped):
    message = {"role": role, "content": [{"type": "text", "text": text}]}
    [shown] = template([*CHATML, "<answer>", "</answer>"]).escaped([message])
    assert shown["content"][0]["text"] == ("<\u200b" + text[1:] if escaped else text)
