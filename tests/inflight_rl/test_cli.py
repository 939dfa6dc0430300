import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

from inflight_rl.cli import COMMANDS

RL = str(Path(sys.executable).with_name("rl"))


@pytest.mark.quick
def test_help_lists_every_command_and_imports_none_of_them():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", RL, "--help"], capture_output=True, text=True, check=True
    )
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "inflight_rl.cli" in imported
    assert not imported & {"contracts", "pydantic", "loguru", "orchestrator", "torch"}


@pytest.mark.quick
def test_version_is_the_installed_one():
    done = subprocess.run([sys.executable, "-P", "-m", "inflight_rl", "--version"], capture_output=True, text=True)
    assert done.stdout == f"inflight-rl {importlib.metadata.version('inflight-rl')}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_under_its_own_name(command):
    done = subprocess.run([RL, command, "--help"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"usage: rl {command} ")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "rollouts"),
        (["trian"], "train?"),
        (["trian"], ", ".join(COMMANDS)),
        (["resume"], "Did you mean train?"),
        (["config.toml"], "rl train config.toml"),
    ],
)
def test_a_missing_or_unknown_command_gets_advice(words, advice):
    done = subprocess.run([RL, *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert advice in done.stdout + done.stderr
