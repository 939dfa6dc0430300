"""The manual against the product. Its notebook runs in `inflight_rl/api`, and the README in `test_packaging`."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from types import SimpleNamespace

import pytest

from contracts.config import load_config
from inflight_rl.cli import COMMANDS
from testkit import ROOT
from testkit.manual import PAGES, blocks
from testkit.runs import rl, rl_lines
from testkit.workers import Table

AROUND = {"output_dir": "run", "max_steps": 10, "model": {"name": "a/b"}, "orchestrator": {"env": [{"id": "qa"}]}}


def examples(language):
    found = [(path.name, block) for path in PAGES for block in blocks(path, language)]
    return [pytest.param(name, block, id=f"{name}-{number}") for number, (name, block) in enumerate(found)]


@cache
def flags_of(command):
    return re.findall(r"^  (?:-\w[^,\n]*, )?(--[\w-]+)", rl(command, "--help").stdout, flags=re.MULTILINE)


def test_the_config_reference_is_current(tmp_path):
    script, written = ROOT / "scripts" / "write_config_reference.py", tmp_path / "config.md"
    subprocess.run([sys.executable, script, written], check=True)
    assert (ROOT / "docs" / "config.md").read_text() == written.read_text(), f"run {script}"


def test_the_readme_lists_every_page():
    assert [path.name for path in PAGES[1:] if f"(docs/{path.name})" not in PAGES[0].read_text()] == []


def test_every_command_is_in_the_manual():
    assert [name for name in COMMANDS if f"`rl {name}" not in (ROOT / "docs" / "commands.md").read_text()] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_and_paths_lead_somewhere(path):
    text = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", text)):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    ours = r"\b(?:contracts|orchestrator|trainer|inference|inflight_\w+|scripts|test\w+|configs)/[\w/]+\.(?:py|toml)"
    assert [name for name in re.findall(ours, path.read_text()) if not (ROOT / name).exists()] == []


@pytest.mark.parametrize(("name", "block"), examples("toml"))
def test_config_examples_load(name, block, tmp_path, monkeypatch):
    for variable in re.findall(r"\$\{(\w+)\}", block):
        monkeypatch.setenv(variable, "set-by-the-reader")
    path = tmp_path / "example.toml"
    path.write_text(block)
    if "train_step_s" in block:  # a file of workloads
        assert [line["name"] for line in rl_lines("plan", path, "--json")] == list(tomllib.loads(block))
    else:
        around = {**AROUND, "model": {}} if "model.random" in block else AROUND
        assert load_config([around, path]).as_written() != load_config(AROUND).as_written()


@pytest.mark.parametrize(("name", "block"), examples("sh"))
def test_command_examples_use_real_flags(name, block):
    for command, rest in re.findall(r"\brl ([a-z-]+)([^#|>&;\n]*)", block.replace("\\\n", " ")):
        for flag, value in re.findall(r"(--[\w.+-]+)[= ]?((?!--)\S*)", " ".join(shlex.split(rest))):
            if flag not in flags_of(command) and value != "@":
                load_config(AROUND, [flag, *filter(None, [value])])


@pytest.mark.anyio
@pytest.mark.parametrize(("name", "block"), [each for each in examples("python") if each.values[0] != "python.md"])
async def test_python_examples_run(name, block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(block)
    defined = runpy.run_path("example.py")
    if "codex" in defined:  # it needs those agents, and test_coding_agents.py runs it with them
        assert len(defined["load_environment"]().examples(False)) == 1
    elif "load_environment" in defined:
        env = defined["load_environment"]()
        table = Table(tmp_path, env, script=[env.examples(False)[0].get("answer", "3")] * 9)
        assert max(each.reward for each in await table.rollouts()) > 0
    elif "by_spread" in defined:
        assert defined["by_spread"]({"a": SimpleNamespace(spread=0.0)}, 1, temperature=0.1) == {"a": 1}
    else:
        assert defined["best_only"]([0.5, 2.0], None) == [0, 1]
        assert defined["reinforce"](SimpleNamespace(advantages=2.0, logprobs=-3.0), None) == 6
