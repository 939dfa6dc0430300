import argparse
import json
import re
import tomllib
from pathlib import Path

import jsonschema
import pytest

from contracts.config import load_config, migration, parse_config_arguments
from contracts.config.changes import changed_keys
from contracts.config.schema import field_at, json_schema
from inflight_common.errors import ConfigError
from testkit import ROOT
from testkit.messages import naming

pytestmark = pytest.mark.quick

BASE = """\
output_dir = "run"
max_steps = 5
[model]
name = "m"
[orchestrator]
batch_size = 16
eval = { interval = 2 }
[[orchestrator.env]]
id = "a"
args = { level = 1, kind = "x" }
[trainer]
lr = 1e-5
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("base.toml").write_text(BASE)


def load(line, **files):
    for name, text in files.items():
        Path(f"{name}.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    parser = argparse.ArgumentParser()
    parser.add_argument("--dry-run", action="store_true")
    return parse_config_arguments(parser, line.split())[0]


@pytest.mark.parametrize(
    "line",
    [
        "base.toml top.toml --trainer.warmup_steps 2",
        "@ base.toml @ top.toml --dry-run --trainer.warmup-steps=2",
        "--trainer.warmup_steps 2 @base.toml @top.toml",
        "@ base.toml --trainer @ trainer.toml --max-steps None",
    ],
)
def test_tables_merge_and_overrides_win_wherever_they_stand(line):
    config = load(
        line, top='max_steps = "None"\ntrainer = {eps = 1, warmup_steps = 9}', trainer="eps=1\nwarmup_steps=2"
    )
    assert (config.trainer.lr, config.trainer.eps, config.trainer.warmup_steps, config.max_steps) == (1e-5, 1, 2, None)


def test_a_list_is_replaced_whole():
    [env] = load("base.toml top.toml", top='[[orchestrator.env]]\nid = "b"').orchestrator.env
    assert (env.id, env.args) == ("b", {})


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("--trainer.compile base.toml", "trainer.compile", True),
        ("--no-trainer.activation-checkpointing", "trainer.activation_checkpointing", False),
        ("--trainer.lora base.toml", "trainer.lora", {}),
        ("--no-orchestrator.eval", "orchestrator.eval", None),
        ("--trainer.lora.target-modules q k base.toml", "trainer.lora.target_modules", ["q", "k"]),
        ('--trainer.lora.target-modules ["q","k"]', "trainer.lora.target_modules", ["q", "k"]),
        ('--orchestrator.env.0.args {"level":3}', "orchestrator.env.0.args", {"level": 3, "kind": "x"}),
        ("--orchestrator.env.0.args.http-headers.X-Id 007", "orchestrator.env.0.args.http_headers", {"X-Id": "007"}),
        ("--orchestrator.env.0.args.path data.json", "orchestrator.env.0.args.path", "data.json"),
        ("--orchestrator.env.+.id b --orchestrator.env.1.weight 2", "orchestrator.env.1", {"id": "b", "weight": 2}),
        ("--orchestrator.env.0.name 1e5", "orchestrator.env.0.name", "1e5"),
        ("--output_dir ~/r", "output_dir", str(Path.home() / "r")),
    ],
)
def test_each_form_of_override(words, key, value):
    found = load(f"base.toml {words}").as_written()
    for part in key.split("."):
        found = found[int(part) if part.isdecimal() else part]
    assert found == value


def test_mappings_and_json_are_layers_too():
    Path("top.json").write_text(json.dumps({"max_steps": None}))
    given = {"output_dir": Path("other"), "trainer.lr": 2, "orchestrator.env.+": {"id": "b", "args": {"x": (1, 2)}}}
    config = load_config(["base.toml", Path("top.json"), given])
    assert (config.output_dir, config.max_steps, config.trainer.lr) == (Path("other"), None, 2)
    assert [env.args for env in config.orchestrator.env] == [{"level": 1, "kind": "x"}, {"x": [1, 2]}]
    with pytest.raises(ConfigError, match=naming("given settings", "trainer.lrr", "lr?")):
        load_config(["base.toml", {"trainer": {"lrr": 1}}])


@pytest.mark.parametrize(
    ("line", "top", "message"),
    [
        ("top.toml base.toml", "# seeed = 1\n\nseeed = 1", r"^top.toml:3: seeed .* Did you mean seed\?$"),
        ("base.toml top.toml", "[trainer]\n\nlr = 'x'", r"^top.toml:3: trainer.lr .*number"),
        ("base.toml top.toml --trainer.lr -1", "trainer.lr = 1", "command line.*trainer.lr"),
        ("base.toml --trainer @ top.toml", "lr = 1\nrank = 2", r"^top.toml:2: trainer.rank .* Did you mean ranks\?"),
        ("base.toml top.toml", "orchestrator.rollouts_per_example = 5", "^base.toml:6: orchestrator: batch_size 16"),
        (
            "base.toml top.toml",
            "[[orchestrator.env]]\nid='a'\n[[orchestrator.env]]\nname='b'",
            "^top.toml:3: .*1.id is",
        ),
        ("base.toml top.toml", "[orchestrator]\nenv = [\n{id='a'},\n{id='b', wait=2},\n]", "^top.toml:4: .*env.1.wait"),
        ("base.toml top.toml", 'model.name = """\nnme = 1\n"""\nmodel.nme = 1', "^top.toml:4: model.nme"),
    ],
)
def test_an_error_has_the_file_and_line_that_gave_the_key(line, top, message):
    with pytest.raises(ConfigError, match=message):
        load(line, top=top)


@pytest.mark.parametrize(
    "saved",
    [
        *(BASE.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        re.sub('"(.*?)"', "\u201c\\1\u201d", BASE).encode("cp1252"),
        re.sub('"(.*?)"', "\u2018\\1\u2019", BASE).replace(" = ", "\xa0= ").replace("e-5", "e\u22125"),
        f"```toml\n{BASE}```\n",
        BASE.replace("\n", "\r") + "\x1a",
    ],
)
def test_a_file_from_windows_or_a_word_processor_reads_alike(saved):
    assert load("saved.toml", saved=saved) == load("base.toml")


def args_read(line):
    text = f'output_dir = "r"\nmodel.name = "m"\n[[orchestrator.env]]\nid = "a"\n[orchestrator.env.args]\n{line}'
    return load("args.toml", args=text).orchestrator.env[0].args


@pytest.mark.parametrize(
    "line",
    [
        r'chat_template = "a\nb.jinja"',
        r"path = '$.a\.b'",
        r'input_file = "a\tb\\c"',
        r"python = 'env\bin\python3'",
        r'stop = ["\u000C", "\\frac", "\u0008"]',
        'said = "\u201cx\u201d \u2013\xa0y" # \u2018z\u2019',
        'code = """\n```\npath = "a\\\\b"\n```\n"""',
        'sum = "√2 ≈ 1.41, €5"',
    ],
)
def test_valid_toml_is_never_altered(line):
    assert args_read(line) == tomllib.loads(line)


def test_our_own_paths_take_backslashes():
    text = r"""
output_dir = "runs\test\new\first\base"
inference.vllm.python = 'env\\bin'
[model]
name = 'models\base'
[[orchestrator.env]]
id = "qa"
args = { path = "data\\caf\u00e9.csv", system_prompt = "say \u201Chi\u201D\n", answer_column = 'a\b' }
"""
    config = load("win.toml", win=text)
    paths = str(config.output_dir), config.inference.vllm.python, config.model.name
    assert paths == ("runs/test/new/first/base", "env/bin", "models/base")
    args = config.orchestrator.env[0].args
    assert args == {"path": "data/café.csv", "system_prompt": "say “hi”\n", "answer_column": "a\\b"}
    assert load("base.toml --model @ model.toml", model=r'name = "a\tiny"').model.name == "a/tiny"


@pytest.mark.parametrize("key", ["path", "input_file", "chat_template"])
def test_any_path_that_makes_the_toml_invalid_gets_slashes(key):
    assert args_read(rf'{key} = "C:\Users\new\q.csv"') == {key: "C:/Users/new/q.csv"}


@pytest.mark.parametrize("value", [r'"\boxed{1}"', r'["\frac12"]', r'"""\frac12"""', r'"\d+"', r'"\underline"'])
def test_latex_and_patterns_between_double_quotes_are_refused(value):
    with pytest.raises(ConfigError, match=r"^args\.toml:6: .*single quotes"):
        args_read(f"prompt = {value}")


def test_an_american_spelling_is_saved_as_released_and_is_no_change():
    british, american = (load(f"base.toml --trainer.algorithm.advantage {word}") for word in ("centred", "centered"))
    assert american.as_written()["trainer"]["algorithm"] == {"advantage": "centred"}
    assert changed_keys(british.model_dump(mode="json"), american) == []
    for word in ("centred", "centered"):
        jsonschema.validate({"trainer": {"algorithm": {"advantage": word}}}, json_schema())


@pytest.mark.parametrize(("theirs", "ours"), [*migration.PRIME_RL.items(), *migration.TRL.items()])
def test_another_systems_key_gets_our_name_as_in_the_manual(theirs, ours):
    assert field_at(ours.split("."))
    with pytest.raises(ConfigError, match=re.escape(f"Here it is {ours}.")):
        load_config(["base.toml", {theirs.replace("orchestrator.env.", "orchestrator.env.0."): 1}])
    page = (ROOT / "docs" / "migrating.md").read_text()
    assert re.search(rf"`{re.escape(theirs)}`[^|]*\| `{re.escape(ours)}` \|", page)


def test_every_key_that_the_manual_offers_a_newcomer_exists():
    page = (ROOT / "docs" / "migrating.md").read_text()
    ours = [key for cell in re.findall(r"(?m)^\| `[^|]*\|([^|]*)", page) for key in re.findall("`(.*?)`", cell)]
    assert len(ours) > 60
    assert [key for key in ours if not field_at(key.split("."))] == []
