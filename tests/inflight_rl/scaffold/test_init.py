import json
import tomllib
from itertools import pairwise
from pathlib import Path

import jsonschema
import pytest

from contracts.config import Config, load_config
from contracts.config.schema import all_keys, field_at, table_in
from inflight_common.errors import ConfigError
from inflight_rl.commands import init, schema
from orchestrator.worker.envs import discovery
from testkit import ROOT

pytestmark = pytest.mark.quick

CONFIGS = ROOT / "configs"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_plain_starter_is_the_quickstart_with_a_comment_on_each_key():
    init.main([])
    assert load_config("rl.toml") == load_config(CONFIGS / "quickstart.toml")
    lines = Path("rl.toml").read_text().splitlines()
    assert all(above.startswith("# ") for above, line in pairwise(lines) if line[:1].isalpha())
    assert json.loads(Path(lines[0].removeprefix("#:schema ")).read_text())["properties"]["seed"]["description"]


def test_no_file_is_overwritten():
    for name in ("rl.toml", "rl.schema.json"):
        Path(name).write_text("mine")
    with pytest.raises(ConfigError, match="-o FILE"):
        init.main([])
    init.main(["-o", "other.toml"])
    assert Path("rl.toml").read_text() == Path("rl.schema.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "header", "row", "columns", "grader"),
    [
        ("q.csv", "question,answer", "What is # + 1?,#.5", ("question", "answer"), "number"),
        ("my q.csv", "ID;Problem;Ground truth", "#;Agent #?;00#", ("Problem", "Ground truth"), "exact"),
        ("q.tsv", "Frage\tAntwort", "Wer ist #?\tZoë", ("Frage", "Antwort"), "exact"),
        ("q.csv", "question_id,question_text,A,B,C,label", "#,Pick #,x,y,z,B", ("question_text", "label"), "choice"),
        ("q.csv", "question,A,B,correct", "Pick #,x,y,B", ("question", "correct"), "choice"),
        ("q.csv", "a,b,question,answer", "#,1,What is # + 1?,#", ("question", "answer"), "number"),
        ("q.jsonl", "", r'{"prompt": "Root of #?", "target": "\\sqrt{#}"}', ("prompt", "target"), "math"),
    ],
)
def test_the_starter_suits_the_file(name, header, row, columns, grader):
    Path(name).write_text("\n".join([header, *(row.replace("#", str(number)) for number in range(20))]))
    init.main([name])
    [env] = load_config("rl.toml").orchestrator.env
    assert (env.args["question_column"], env.args["answer_column"], env.args["grader"]) == (*columns, grader)
    loaded = discovery.load(env.id, env.args, evaluated=True)
    assert (len(loaded.examples(False)), len(loaded.examples(True))) == (15, 2)


def test_the_token_limits_follow_the_longest_row():
    Path("q.csv").write_text("question,answer\n" + "Short?,1\n" * 20 + f"{'7' * 900},{'7' * 30}\n")
    init.main(["q.csv"])
    config = load_config("rl.toml")
    assert 30 < config.orchestrator.sampling.max_tokens < 40
    assert 1000 < config.model.max_seq_len <= 8192


def test_columns_that_cannot_be_told_are_asked_for():
    Path("q.csv").write_text("x,y,z\n1,2,3\n")
    with pytest.raises(ConfigError, match="--question-column"):
        init.main(["q.csv"])
    assert not Path("rl.toml").exists()
    init.main(["q.csv", "--question-column", "z", "--answer-column", "x"])
    assert load_config("rl.toml").orchestrator.env[0].args["question_column"] == "z"


def test_the_schema_takes_the_shipped_configs_and_layers_and_refuses_mistakes(capsys):
    schema.main([])
    printed = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(printed)
    validator = jsonschema.Draft202012Validator(printed)
    for path in {*CONFIGS.glob("*.toml")} - {CONFIGS / "workloads.toml"}:
        validator.validate(tomllib.loads(path.read_text()))
    validator.validate({"model": {"max_seq_len": 9}})
    for mistake in ({"trainer": {"lrr": 1}}, {"max_steps": 0}, {"orchestrator": {"env": [{"weight": 1}]}}):
        assert not validator.is_valid(mistake)


def test_every_key_is_described():
    fields = {key: field_at(key.split(".")) for key in all_keys(Config)}
    assert [key for key, field in fields.items() if not field.description and not table_in(field.annotation)] == []
