"""Mistakes that newcomers make, each in a folder that `rl init questions.csv` has just set up."""

import re
import shlex
import socket
import sys
from pathlib import Path

import pytest

from contracts.config import load_config
from inflight_common.errors import ConfigError
from inflight_rl import cli
from orchestrator.scheduling.preflight import warn_of_likely_mistakes
from testkit.messages import names
from testkit.runs import rl

pytestmark = pytest.mark.quick

TRAIN, EXAMPLES = "train rl.toml", "examples rl.toml"
ROWS = "What is 1 + 1?,2\n" * 9

# The command; a text of rl.toml and what replaces it, or a file and what it holds; and the fix that must be named.
MISTAKES = {
    "no command": ("rl.toml", None, "rl train rl.toml"),
    "misspelt command": ("trian rl.toml", None, "Did you mean train?"),
    "no config": ("train", None, "rl train rl.toml"),
    "wrong config name": ("train config.toml", None, "This folder has rl.toml"),
    "data as the config": ("train questions.csv", None, "rl init questions.csv"),
    "YAML config": ("train grpo.yaml", None, "`rl init` writes one"),
    "Hydra's override": (f"{TRAIN} trainer.lr=1e-6", None, "--trainer.lr VALUE"),
    "flag without its table": (f"{TRAIN} --lr 1e-6", None, "Did you mean trainer.lr?"),
    "table as a flag": (f"{TRAIN} --model Qwen/Qwen3-0.6B", None, "Did you mean model.name?"),
    "misspelt flag": (f"{TRAIN} --dryrun", None, "Did you mean --dry-run?"),
    "flag to resume": (f"{TRAIN} --resume", None, "The same command resumes"),
    "TRL's key": (f"{TRAIN} --num_generations 4", None, "orchestrator.rollouts_per_example"),
    "prime-rl's key": ("@ rl.toml --trainer.optim.lr 1e-6", None, "trainer.lr"),
    "misspelt key": (TRAIN, ("\nbatch_size", "\nbatchsize"), "Did you mean batch_size?"),
    "key below the wrong table": (TRAIN, ("[trainer]", "[trainer]\nmax_steps = 3"), "at the top"),
    "text without quotes": (TRAIN, ('"qa"', "qa"), "Text needs quotes"),
    "number in quotes": (TRAIN, ("[trainer]", '[trainer]\neps = "1e-8"'), "Remove the quotes"),
    "Python's True": (TRAIN, ("[trainer]", "[trainer]\ncompile = True"), "in small letters"),
    "single brackets": (TRAIN, ("[[orchestrator.env]]", "[orchestrator.env]"), "Write [[orchestrator.env]]"),
    "LaTeX in double quotes": (TRAIN, ("Answer with a number.", r"Use \boxed{}."), "'single quotes'"),
    "argument outside args": (TRAIN, ("[orchestrator.env.args]", ""), "go in its args"),
    "batch that groups don't divide": (f"{TRAIN} --orchestrator.batch_size 101", None, "Set batch_size to "),
    "greedy training": (f"{TRAIN} --orchestrator.sampling.temperature 0", None, "belongs in orchestrator.eval"),
    "Windows drive": (f"{TRAIN} --output_dir 'C:\\runs'", None, "/mnt/c/"),
    "unset variable": (TRAIN, ("questions.csv", "${QUESTIONS_FILE}"), ("QUESTIONS_FILE", "Export")),
    "key in place of its variable": (f"{TRAIN} --inference.api_key_env sk-1234", None, ("api_key_env", "variable")),
    "CSV without a header": ("init questions.csv -o b.toml", ("questions.csv", ROWS), "first line question,answer"),
    "workbook": ("init q.xlsx -o b.toml", ("q.xlsx", "PK\x03\x04"), '"CSV UTF-8"'),
    "comma in a cell": (EXAMPLES, ("questions.csv", f"question,answer\n{ROWS}Add 1, 2,3"), "in double quotes"),
    "init twice": ("init", None, "name another with -o"),
    "misspelt argument": (EXAMPLES, ("\ngrader", "\ngradr"), "Did you mean grader?"),
    "misspelt environment": (TRAIN, ('"qa"', '"larger_numbers"'), "Did you mean larger-number?"),
    "data as the environment": (TRAIN, ('"qa"', '"questions.csv"'), 'Write id = "qa"'),
    "no load_environment": (f"{EXAMPLES} --orchestrator.env.0.id mine", ("mine.py", "x = 1"), "Add one"),
    "package not installed": (
        f"{EXAMPLES} --orchestrator.env.0.id mine",
        ("mine.py", "import nonesuch"),
        "Install its",
    ),
    "model's web address": (f"{TRAIN} --model.name https://huggingface.co/a/b/tree/main", None, 'alone: "a/b"'),
    "Ollama's model name": (f"{TRAIN} --model.name llama3:8b", None, "Give a hub name"),
    "encoder as the model": (TRAIN, ("model/config.json", '{"architectures": ["BertForMaskedLM"]}'), "Give a hub name"),
    "run as the model": (f"{TRAIN} --model.name old", ("old/run.json", ""), "old/weights/step_N"),
    "missing extra": (f"{TRAIN} --trackers.wandb", None, ("not installed", "wandb", "uv ")),
    "port in use": (TRAIN, None, "--inference.port"),
    "working folder as output_dir": (f"{TRAIN} --output_dir .", None, ("output_dir", "empty")),
    "report of the wrong folder": ("report runs", ("runs/first/run.json", ""), "Did you mean runs/first?"),
}


def run(words):
    """The exit code and the message. In this process, where the command's own module gives them."""
    if words[0] not in cli.COMMANDS:
        done = rl(*words, check=False)
        return done.returncode, done.stderr
    try:
        return cli.run(words[0], words[1:]) or 0, ""
    except ConfigError as error:
        return error.exit_code, str(error)


@pytest.fixture(autouse=True)
def starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    Path("questions.csv").write_text("question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(20)))
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    run(["init", "questions.csv"])
    config = re.sub('"HuggingFaceTB/.*"', '"model"', Path("rl.toml").read_text())
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that no run starts, whatever goes unnoticed
        Path("rl.toml").write_text(f"{config}\n[inference]\nport = {taken.getsockname()[1]}\n")
        yield


@pytest.mark.parametrize(("command", "change", "fix"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_a_message_that_names_the_fix(command, change, fix, capfd):
    config = Path("rl.toml").read_text()
    if change and re.search(r"\.(csv|xlsx|py|json)$", change[0]) and "${" not in change[1]:
        Path(change[0]).parent.mkdir(parents=True, exist_ok=True)
        Path(change[0]).write_text(change[1])
    elif change:
        assert change[0] in config
        Path("rl.toml").write_text(config.replace(*change))
    code, message = run(shlex.split(command))
    message += capfd.readouterr().err
    assert names(message, *([fix] if isinstance(fix, str) else fix))
    assert code == 2
    assert "Traceback" not in message


@pytest.mark.parametrize(
    ("layer", "fix"),
    [
        ({}, None),
        ({"orchestrator.rollouts_per_example": 1}, "Set rollouts_per_example"),
        ({"orchestrator.sampling.max_tokens": 9999}, "Raise model.max_seq_len"),
        ({"trainer.lr": 0.01}, "Try 1e-6"),
    ],
)
def test_a_setting_that_runs_but_was_hardly_meant_gets_a_warning(layer, fix, monkeypatch):
    said = []
    monkeypatch.setattr("loguru.logger.warning", lambda text, *values: said.append(text.format(*values)))
    warn_of_likely_mistakes(load_config(["rl.toml", layer]))
    assert [fix in each for each in said] == ([True] if fix else [])
