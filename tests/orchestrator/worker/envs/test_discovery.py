import re
import sys

import pytest

from inflight_common.errors import ConfigError
from orchestrator.worker.envs import discovery

pytestmark = pytest.mark.quick

SOURCE = """
from inflight_rl.env import Env

def load_environment(size=1, *, evaluated):
    return Env(["train"] * size, held_out=["held out"] * evaluated)
"""


@pytest.fixture(autouse=True)
def _own_module(tmp_path, monkeypatch):
    (tmp_path / "own_env.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_env", None)


@pytest.mark.parametrize("env_id", ["own_env", "own-env", "own_env.py", "someone/own-env"])
def test_a_module_in_the_current_folder_gets_its_arguments(env_id):
    env = discovery.load(env_id, {"size": 3}, evaluated=True)
    assert (len(env.examples(held_out=False)), len(env.examples(held_out=True))) == (3, 1)


@pytest.mark.parametrize(
    ("env_id", "file"),
    [
        ("mine/math_problems.py", "mine/math_problems.py"),
        ("mine/math_problems", "mine/math_problems/__init__.py"),
        ("json.py", "json.py"),
        ("other/own_env.py", "other/own_env.py"),
    ],
)
def test_a_path_loads_that_file_whatever_else_has_its_name(tmp_path, env_id, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(SOURCE.replace('"train"', repr(file)))
    assert discovery.load("own_env.py", {}).examples(False)[0]["prompt"] == "train"
    assert discovery.load(env_id, {}).examples(False)[0]["prompt"] == file


@pytest.mark.parametrize(
    ("env_id", "args", "message"),
    [
        ("larger-numbr", {}, "Did you mean larger-number"),
        ("Questions.CSV", {}, 'Write id = "qa"'),
        ("mine/math_problems.py", {}, "there is no file"),
        ("mine/math-problems", {}, "inflight-rl's own"),
        ("json", {}, "has no load_environment"),
        ("own_env", {"sise": 3}, r"'sise'.*: size\.$"),
        ("own_env", {"evaluated": True}, "Remove it"),
    ],
)
def test_mistakes_name_their_fix(env_id, args, message):
    with pytest.raises(ConfigError, match=message):
        discovery.load(env_id, args)


@pytest.mark.parametrize(("args", "named"), [({"sise": 3}, "'sise'"), ({}, "'size'")])
def test_a_required_argument_that_is_misspelt_or_missing_is_named(tmp_path, args, named):
    (tmp_path / "own_env.py").write_text(SOURCE.replace("size=1", "size"))
    with pytest.raises(ConfigError, match=named):
        discovery.load("own_env", args)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1\ndef broken(:", r"SyntaxError.*tasks/faulty\.py:2"),
        ("import no_such_package", r"no_such_package.*venv\.install"),
        ("raise ModuleNotFoundError(name='reasoning_gym')", r"Run: .*--extra reasoning-gym"),
    ],
)
def test_a_file_that_does_not_import_is_explained(tmp_path, source, cause):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "faulty.py").write_text(source)
    with pytest.raises((SyntaxError, ImportError)) as raised:
        discovery.load("tasks/faulty.py", {})
    assert re.search(cause, discovery.explain(raised.value))
