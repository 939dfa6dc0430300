import pytest

from inflight_common.tool_calls import certain_content, split_tool_calls

pytestmark = pytest.mark.quick

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'


def test_calls_follow_the_content_and_the_last_may_be_left_open():
    text = f'1 < 2\n{CALL}\n<tool_call>{{"name": "g", "arguments": {{}}}}'
    content, calls = split_tool_calls(text)
    assert content == "1 < 2\n"
    functions = [{"name": "f", "arguments": '{"x": "é"}'}, {"name": "g", "arguments": "{}"}]
    assert [call["function"] for call in calls] == functions
    assert calls[0]["id"] != calls[1]["id"]
    assert all(content.startswith(certain_content(text[:end])) for end in range(len(text)))
    assert certain_content("1 < 2") == "1 < 2"


@pytest.mark.parametrize(
    "inside",
    ["", "3", '{"name": "f"', '{"name": "f"}', '{"name": 1, "arguments": {}}', r'{"name": "\ud800", "arguments": {}}'],
)
def test_one_malformed_call_leaves_the_whole_reply_as_text(inside):
    text = f"{CALL}<tool_call>{inside}</tool_call>"
    assert split_tool_calls(text) == (text, [])
