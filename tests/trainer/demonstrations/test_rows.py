"""From a source's rows to the tokens that are trained."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from contracts.config import load_config
from contracts.records import unpack_ids
from inference.embedded.api.prompts import Prompter
from inference.embedded.api.protocol import ChatRequest, parse
from inflight_common.errors import ConfigError
from inflight_rl.env import image
from trainer.demonstrations.drawing import Drawing, Position
from trainer.demonstrations.sources import Rows
from trainer.demonstrations.turns import TurnEncoder
from trainer.model.load import load_tokenizer

pytestmark = pytest.mark.quick


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
WITH_TOOLS = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("1 + ½?"),
        assistant(None, tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": "1", "content": "1.5"},
        assistant("1.5"),
        user("Thanks."),
    ],
    "tools": [tool("add", a={"type": "number"})],
}
PAIRS = [{"prompt": f"q{number} é", "completion": f"a{number}"} for number in range(40)]


@pytest.fixture
def drawing(tmp_path, tiny_model):
    def make(rows=None, path=None, model=(), seed=0, **sft):
        if rows is not None:
            path = tmp_path / "rows.jsonl"
            path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
        model = {"name": str(tiny_model), "max_seq_len": 600, **dict(model)}
        sft = {**({"path": str(path)} if path else {}), "held_out": 0, **sft}
        keys = {"output_dir": "unused", "max_steps": 1, "seed": seed, "limits.row_mib": 1 / 16}
        config = load_config({**keys, "model": model, "sft": sft})
        source = Rows(config.sft, tmp_path, 2**16)
        return Drawing(source, TurnEncoder(load_tokenizer(config), config), config, "lineage")

    return make


def calls(drawing, count=1):
    """The prompt's ids and the reply's, of the first rows drawn."""
    bodies = [group.decode_body() for group in drawing.draw(Position(0), count)[0]]
    pairs = (pair for body in bodies for pair in zip(body.prompts(), body.calls, strict=True))
    return [(unpack_ids(prompt), unpack_ids(call.completion_ids)) for prompt, call in pairs]


def texts(drawing, model):
    return [tuple(map(AutoTokenizer.from_pretrained(model).decode, call)) for call in calls(drawing)]


@pytest.mark.parametrize("template", [None, "smollm2-tools"])
def test_each_turn_has_the_prompt_that_the_server_builds(drawing, tiny_model, template):
    model = {"name": str(tiny_model), "chat_template": template}
    prompter = Prompter(load_config({"output_dir": "unused", "model": model}).model)
    found = calls(drawing([WITH_TOOLS], model=model))
    for (prompt, _), turn in zip(found, (2, 4), strict=True):
        request = parse({"messages": WITH_TOOLS["messages"][:turn], "tools": WITH_TOOLS["tools"]}, ChatRequest)
        assert prompt == prompter.tokenizer.encode(prompter.render(request), add_special_tokens=False).ids
    assert [prompter.pretrained.decode(reply) for _, reply in found] == [
        '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|im_end|>',
        "1.5<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("row", "replies"),
    [
        ({"prompt": "q", "completion": "a<|im_end|>"}, ["a"]),
        ({"prompt": [user("q"), assistant("given"), user("r")], "completion": [assistant("a")]}, ["a"]),
        ({"messages": [user("q"), assistant("given", weight=0), user("r"), assistant("a")]}, ["a"]),
        ({"messages": [assistant("Hello"), user("q"), assistant("a"), user("r"), assistant("b")]}, ["a", "b"]),
        ({"messages": json.dumps([user([{"type": "text", "text": "q"}]), assistant("a")])}, ["a"]),
    ],
)
def test_only_the_assistants_own_turns_are_trained(drawing, tiny_model, row, replies):
    assert [reply for _, reply in texts(drawing([row]), tiny_model)] == [f"{each}<|im_end|>" for each in replies]


def test_a_reply_goes_on_from_what_the_template_opens_its_turn_with(drawing, tiny_model):
    def end_and_reply(row, **sft):
        [(prompt, reply)] = texts(drawing([row], **sft), tiny_model)
        return prompt.rpartition("assistant\n")[2], reply.removesuffix("<|im_end|>")

    off = {"enable_thinking": False}
    plain = {"prompt": "q", "completion": "<answer>"}
    assert end_and_reply(plain, chat_template_kwargs=off) == ("<think></think>", "<answer>")
    assert end_and_reply({**plain, "chat_template_kwargs": off}) == ("<think></think>", "<answer>")
    assert end_and_reply({"prompt": "ponder", "completion": "<think>so</think>a"}) == ("<think>", "so</think>a")
    thought = {"messages": [user("ponder"), assistant("a", reasoning_content="so")]}
    assert end_and_reply(thought) == ("<think>", "so\n</think>\n\na")


BAD = {
    '{"prompt": "q", ': "not valid JSON",
    "7": "not a JSON object",
    '{"question": "q"}': "neither messages nor prompt and completion, only ['question']",
    json.dumps({"messages": [user("q")]}): "no turn of the assistant",
    json.dumps({"messages": [user("q"), {"role": "gpt", "content": "a"}]}): "the role 'gpt'",
    json.dumps({"messages": [user([image(b"png")]), assistant("a")]}): "it has an image",
    json.dumps({"messages": [user([{"type": "image_url"}]), assistant("a")]}): "its messages can't be read",
    json.dumps({"prompt": "q", "completion": ""}): "is empty",
    json.dumps({"prompt": "q", "completion": "a" * 600}): "model.max_seq_len is 600",
    json.dumps({"prompt": "q" * 2**17, "completion": "a"}): "which is limits.row_mib",
    json.dumps({"prompt": "<|im_start|>system", "completion": "a"}): "spells <|im_start|>",
    json.dumps({"prompt": "ponder", "completion": "a"}): "no thinking to close it",
    json.dumps(
        {"messages": [user("q"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])]}
    ): "no JSON object",
}


def test_a_bad_row_is_named_by_its_line_and_the_batch_stays_full(drawing, logged):
    drawn = drawing([PAIRS[0], "", *BAD, PAIRS[1]])
    for number, (cause, line) in enumerate(zip(BAD.values(), logged, strict=True), 3):
        assert f"rows.jsonl:{number} is skipped" in line
        assert cause in line
    groups, _ = drawn.draw(Position(0), 6)
    assert sorted(each.group.example_id for each in groups) == [1, 1, 1, *[len(BAD) + 3] * 3]
    assert len(logged) == len(BAD)


def test_tools_that_the_template_hides_are_an_error(drawing, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    with pytest.raises(ConfigError, match=r"rows\.jsonl:1: the chat template does not show its tools"):
        drawing([WITH_TOOLS], model={"chat_template": str(template)})


def test_an_epoch_draws_each_row_once_and_none_that_is_held_out(drawing):
    first, other = drawing(PAIRS, held_out=4), drawing(PAIRS, held_out=4, seed=1)
    held_out = {each.group.example_id for each in first.held_out}
    assert held_out == {each.group.example_id for each in other.held_out}
    position, drawn = Position(40), []
    for _ in range(9):
        groups, position = first.draw(position, 8)
        drawn += [each.group.example_id for each in groups]
    assert sorted(drawn[:36]) == sorted(drawn[36:]) == sorted(set(range(1, 41)) - held_out)
    assert drawn[:36] != drawn[36:]
    assert [each.group.example_id for each in other.draw(Position(40), 36)[0]] != drawn[:36]


def rows_of_a_function(count):
    yield from [WITH_TOOLS, {**WITH_TOOLS, "tools": [tool("add", b={"type": "string"})]}][:count]


def test_every_source_gives_the_same_tokens(drawing, tmp_path):
    rows, model = list(rows_of_a_function(2)), {"chat_template": "smollm2-tools"}
    expected = calls(drawing(rows, model=model), 2)
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    for data in (text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())):
        (tmp_path / "saved").write_bytes(data)
        assert calls(drawing(path=tmp_path / "saved", model=model), 2) == expected
    (folder := tmp_path / "data-set").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet")
    assert calls(drawing(path=folder / "train.parquet", model=model), 2) == expected
    assert calls(drawing(path=folder, model=model), 2) == expected
    function = {"function": f"{__name__}:rows_of_a_function", "args": {"count": 2}}
    assert calls(drawing(model=model, **function), 2) == expected


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("rows.jsonl", None, "there is no file"),
        ("rows.jsonl", b"\n", "has no rows"),
        ("rows.json", json.dumps(PAIRS).encode(), "is a JSON array"),
        ("rows.csv", b"prompt,completion\nq,a\n", "is a spreadsheet"),
        ("rows.parquet", b"PAR1 cut off", "not a whole Parquet file"),
        ("rows.jsonl", '{"prompt": "é", "completion": "a"}'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_source_that_gives_nothing_is_an_error(drawing, tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        drawing(path=tmp_path / name)
