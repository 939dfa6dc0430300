"""Real builds by uv, of packages that the tests write."""

import fcntl
import json
import subprocess
import sys
import zipfile

import anyio
import pytest

from contracts.config.venv import VenvConfig
from inflight_common.errors import ConfigError, RunError
from orchestrator.scheduling.workers.venvs import interpreter
from testkit.frameworks.bench import bench, in_turn
from testkit.frameworks.venvs import python_of
from testkit.runs import rl_lines, write_config

ENVIRONMENT = """
import importlib.util, shutil, sys
import trainer  # its own, although we have a package of that name
from inflight_grading.bounded import verdict
from inflight_rl.env import Env

def load_environment():
    assert shutil.which("python") == sys.executable
    assert not any(map(importlib.util.find_spec, ["torch", "numpy", "pydantic", "openai", "inference"]))
    examples = [{"prompt": "hello", "answer": trainer.WORD}]
    return Env(examples=examples, rewards=[lambda reply, answer: float(verdict("operator:eq", reply, answer).result())])
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Ours is empty. uv keeps its own."""
    monkeypatch.setenv("UV_CACHE_DIR", subprocess.check_output(["uv", "cache", "dir"], text=True).strip())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "inflight-rl" / "venvs"


def wheel(folder, name, files, requires=(), entry_points=""):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-1.0.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0", *(f"Requires-Dist: {each}" for each in requires)]
    with zipfile.ZipFile(path := folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join(metadata) + "\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", entry_points)
        archive.writestr(f"{info}/RECORD", "")
        for file, text in files.items():
            archive.writestr(file, text)
    return path


def project(folder, word):
    folder.mkdir()
    (folder / "spoken.py").write_text(f"WORD = {word!r}")
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "spoken"\nversion = "1"\n'
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        '[tool.hatch.build.targets.wheel]\nonly-include = ["spoken.py"]\n'
    )
    return folder


def word(**venv):
    command = [python_of(venv), "-BPc", "import spoken; print(spoken.WORD)"]
    return subprocess.check_output(command, text=True).strip()


def test_an_environment_from_an_extra_index_runs_on_its_own_packages(tmp_path):
    files = {"greeting.py": ENVIRONMENT, "trainer.py": "WORD = 'hi'"}
    entry = "[inflight_rl.envs]\nhub-greeting = greeting:load_environment\n"
    built = wheel(tmp_path / "index" / "inflight-greeting", "inflight_greeting", files, ["inflight-rl"], entry)
    (built.parent / "index.html").write_text(f'<a href="{built.name}">{built.name}</a>')
    env = {"id": "hub-greeting", "venv": {"install": ["inflight-greeting"], "index": (tmp_path / "index").as_uri()}}
    with bench(tmp_path, **env) as running:
        assert [running.rollouts(0, in_turn(reply))[0].reward for reply in ("hi", "ho")] == [1, 0]
    config = write_config(tmp_path, "no-model", orchestrator={"env": [env]})
    assert [row["answer"] for row in rl_lines("examples", config)] == ["hi"]


def test_a_changed_wheel_is_installed_again(tmp_path):
    for text in ("one", "two"):
        assert word(install=[str(wheel(tmp_path, "spoken", {"spoken.py": f"WORD = {text!r}"}))]) == text


def test_a_folder_is_editable_and_a_git_url_is_a_snapshot(tmp_path, monkeypatch):
    folder = project(tmp_path / "my env", "committed")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add"]):
        subprocess.run([*git, *arguments], check=True)
    monkeypatch.chdir(tmp_path)
    assert word(install=["./my env"]) == "committed"
    (folder / "spoken.py").write_text("WORD = 'edited'")
    assert word(install=["./my env"]) == "edited"
    assert word(install=[f"spoken @ git+{folder.as_uri()}"]) == "committed"


def test_processes_that_ask_at_once_share_one_build(tmp_path):
    venv = {"install": [str(wheel(tmp_path, "spoken", {"spoken.py": "WORD = 1"}))]}
    ask = f"from testkit.frameworks.venvs import python_of; print(python_of({json.dumps(venv)}))"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    askers = [subprocess.Popen([sys.executable, "-c", ask], **pipes) for _ in range(3)]
    answers, logs = zip(*(asker.communicate(timeout=200) for asker in askers), strict=True)
    assert set(answers) == {python_of(venv) + "\n"}
    assert sum("building its virtual environment" in log for log in logs) == 1


@pytest.mark.quick
def test_waiting_has_a_deadline_and_an_unfinished_build_is_made_again(tmp_path, cache):
    venv = {"install": [str(wheel(tmp_path, "spoken", {"spoken.py": "WORD = 'whole'"}))]}
    python_of(venv)
    for unfinished in (*cache.glob("*/ready"), *cache.glob("*/lib/*/site-packages/spoken.py")):
        unfinished.unlink()
    with next(cache.glob("*.log")).open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        with pytest.raises(RunError, match=r"not ready within venv\.timeout_s = 0\.3"):
            anyio.run(interpreter, VenvConfig(**venv, timeout_s=0.3), "slow")
    assert word(**venv) == "whole"


@pytest.mark.parametrize(
    ("install", "message"),
    [
        (lambda folder: ["./absent"], r"\./absent.* no "),
        (lambda folder: ["anyio<1"], r"uv says: .*anyio<1.*unsatisfiable"),
        (lambda folder: [str(wheel(folder, "clash", {"contracts/__init__.py": ""}))], "a module named contracts"),
    ],
)
def test_a_build_that_can_not_succeed_names_the_cause(tmp_path, install, message):
    with pytest.raises(ConfigError, match=f'"a test".*{message}'):
        python_of({"install": install(tmp_path)})
