"""Replies as vLLM's other parsers give them, and begun replies. The conformance suite has the usual parser's."""

import pytest

from orchestrator.protocol.replies import Choice
from orchestrator.worker.calls.splitting import split_reply
from orchestrator.worker.calls.transcript import Transcript
from orchestrator.worker.envs.interface import Reply
from orchestrator.worker.envs.thinking import Parts

pytestmark = pytest.mark.quick

DRAFT, CALL = ({"function": {"name": name, "arguments": "{}"}} for name in ("draft", "real"))
QUESTION = {"role": "user", "content": "q"}


def xml(name):
    return f"<tool_call>\n<function={name}>\n</function>\n</tool_call>"


def split(message, finish_reason="stop", text="", begun="<think>\n"):
    choice = Choice(message, text, finish_reason)
    return split_reply(choice, begun, has_tools=True, callers_stops=(), separate=False)


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("parsed", "sampled", "finish_reason"),
    [
        ({"reasoning": "12?\n", "content": "\n\n7"}, "12?\n</think>\n\n7", "stop"),
        ({"reasoning_content": "12?", "content": None}, "12?", "length"),
    ],
)
def test_the_parts_are_the_same_with_a_reasoning_parser(parsed, sampled, finish_reason):
    assert split(parsed, finish_reason)[1] == split({"content": sampled}, finish_reason)[1]


def test_an_empty_thought_that_a_reasoning_parser_removed_is_not_taken_for_an_open_one():
    assert split({"content": "7"}, text="</think>7") == (said("7"), Parts("", "7"))


@pytest.mark.parametrize(("after", "calls"), [("", []), (xml("real"), [CALL])])
def test_a_draft_is_not_made_in_a_format_that_only_the_server_reads(after, calls):
    message, parts = split({"content": None, "tool_calls": [DRAFT, *calls]}, text=f"{xml('draft')}</think>So{after}")
    assert (message.get("tool_calls", []), parts) == (calls, Parts(xml("draft"), "So"))


def test_a_reply_that_was_cut_off_is_continued_and_one_that_the_model_ended_is_not():
    transcript = Transcript()
    transcript.add([QUESTION], Reply(said("one"), "length", 1, 1, [], [], [], Parts(None, "one")))
    assert transcript.split_prefill([QUESTION, said("one")]) == ([QUESTION], "one")
    continued = Reply(said("one two"), "stop", 1, 1, [], [], [], Parts(None, "one two"), prefill="one")
    transcript.add([QUESTION], continued, ended=True)
    assert transcript.messages() == [QUESTION, said("one two")]
    for history in ([QUESTION, said("one two")], [QUESTION, said("one"), said("one two")]):
        assert transcript.split_prefill(history) == ([QUESTION, said("one two")], "")
