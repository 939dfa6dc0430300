"""The built wheel, in an environment of its own."""

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest

from inflight_common.host.network import free_port
from testkit import ROOT
from testkit.installing import install, run_uv
from testkit.manual import blocks, newcomers_folder


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"), "uv", "wheel", sys.executable)


def shell(script, commands, folder, variables):
    variables = {**variables, "PATH": f"{commands}:{variables['PATH']}"}
    return subprocess.run(["sh", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)


def test_the_wheel_leaves_out_the_tooling(commands):
    (wheel,) = commands.parents[1].glob("*.whl")
    folders = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert "inflight_common" in folders
    assert not folders & {"scripts", "testkit", "tests"}


def test_the_readme_leads_from_a_file_of_questions_to_a_model_and_its_report(commands, tmp_path, echo_model):
    lines = blocks(ROOT / "README.md", "sh")[0].splitlines()
    assert len(lines) <= 5
    script = "\n".join(line.partition("#")[0] for line in lines if line.startswith("rl "))
    script = script.replace("rl.toml", f"rl.toml --max_steps 2 --inference.port {free_port()}")
    done = shell(script, commands, tmp_path, newcomers_folder(tmp_path, echo_model))
    assert done.returncode == 0, done.stdout + done.stderr
    (run,) = (tmp_path / "runs").iterdir()
    assert json.loads((run / "weights" / "step_2" / "config.json").read_text())["model_type"] == "llama"
    assert "plotly" in (run / "report.html").read_text()


def test_the_wheel_has_the_quickstart_and_names_the_extra_that_is_missing(commands, tmp_path, echo_model):
    script = "python -m inflight_rl init; python -m inflight_rl train rl.toml --trackers.tensorboard true"
    done = shell(script, commands, tmp_path, newcomers_folder(tmp_path, echo_model))
    written, quickstart = tmp_path / "rl.toml", ROOT / "configs" / "quickstart.toml"
    assert tomllib.loads(written.read_text()) == tomllib.loads(quickstart.read_text())
    assert done.returncode == 2, done.stderr
    advice = re.search(r"(uv pip install 'inflight-rl\[tensorboard\] @ file://.*\.whl')", done.stderr)
    assert advice, done.stderr
    done = shell(
        f"{advice[1]} --python {commands}/python; python -c 'import tensorboard'", commands, tmp_path, os.environ
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-manylinux_2_28"])
def test_dependencies_resolve_to_wheels(platform, python, tmp_path, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")  # the oldest that torch is built for
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted, resolved = tmp_path / "wanted.txt", tmp_path / "resolved.txt"
    wanted.write_text("\n".join([*project["dependencies"], *extras["tensorboard"], *extras["wandb"]]))
    target = [f"--python-platform={platform}", f"--python-version={python}", f"--python={sys.executable}"]
    run_uv("pip", "compile", "--only-binary=:all:", *target, wanted, f"--output-file={resolved}")
    assert re.search("^torch==", resolved.read_text(), flags=re.MULTILINE)
