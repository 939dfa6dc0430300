import argparse
import json
import re
from pathlib import Path

import pytest

from contracts.config import foreign, load_config, parse_config_arguments
from contracts.config.schema import field_at
from inflight_common.errors import ConfigError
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


@pytest.mark.parametrize(
    ("key", "written", "read"),
    [
        ("chat_template", r'"a\nb"', "a\nb"),
        ("chat_template", r"'''{{ '\n' }}'''", "{{ '\\n' }}"),
        ("chat_template", r'"templates\new.jinja"', "templates/new.jinja"),
        ("chat_template", r'"templates\chat"', "templates/chat"),
        ("python", r'"import os\nprint(os.sep)"', "import os\nprint(os.sep)"),
        ("python", r"'env\bin\python3'", "env/bin/python3"),
        ("input_file", r'"<a>\n</a>"', "<a>\n</a>"),
    ],
)
def test_code_keeps_its_escapes_under_a_key_that_may_hold_a_path(key, written, read):
    text = f'output_dir = "r"\nmodel.name = "m"\n[[orchestrator.env]]\nid = "a"\nargs.{key} = {written}'
    assert load("code.toml", code=text).orchestrator.env[0].args == {key: read}


def test_backslashes_are_mended_in_paths_and_nowhere_else():
    text = r"""
output_dir = "runs\test\new"
[model]
name = 'models\base'
[[orchestrator.env]]
id = "a"
args = { path = "data\\caf\u00e9.csv", prompt = "say \u201Chi\u201D\n", name = 'a\b', said = "“x”" }
"""
    config = load("win.toml", win=text)
    assert (str(config.output_dir), config.model.name) == ("runs/test/new", "models/base")
    assert config.orchestrator.env[0].args == {
        "path": "data/café.csv",
        "prompt": "say “hi”\n",
        "name": "a\\b",
        "said": "“x”",
    }


@pytest.mark.parametrize(("theirs", "ours"), [*foreign.PRIME_RL.items(), *foreign.TRL.items()])
def test_another_systems_key_gets_our_name_as_in_the_manual(theirs, ours):
    assert field_at(ours.split("."))
    with pytest.raises(ConfigError, match=re.escape(f"Here it is {ours}.")):
        load_config(["base.toml", {theirs.replace("orchestrator.env.", "orchestrator.env.0."): 1}])
    page = (Path(__file__).parents[3] / "docs" / "migrating.md").read_text()
    assert re.search(rf"`{re.escape(theirs)}`[^|]*\| `{re.escape(ours)}` \|", page)


def test_every_key_that_the_manual_offers_a_newcomer_exists():
    page = (Path(__file__).parents[3] / "docs" / "migrating.md").read_text()
    ours = [key for cell in re.findall(r"(?m)^\| `[^|]*\|([^|]*)", page) for key in re.findall("`(.*?)`", cell)]
    assert len(ours) > 60
    assert [key for key in ours if not field_at(key.split("."))] == []
