import json
import subprocess
import sys

import pytest

from inflight_common.errors import ConfigError
from inflight_rl.commands.new_env import main
from testkit.installing import run_uv
from testkit.messages import names
from testkit.runs import rl


def test_a_new_package_passes_its_test_and_once_installed_is_listed_and_runs(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    assert "rl train ./my-task/config.toml" in rl("new-env", "my-task").stdout
    tested = subprocess.run([sys.executable, "-m", "pytest", "-q", "my-task"], capture_output=True, text=True)
    assert "3 passed" in tested.stdout, tested.stdout

    run_uv("pip", "install", "--python", sys.executable, "--target", tmp_path / "site", tmp_path / "my-task")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    listed = {row["id"]: row for row in map(json.loads, rl("envs", "--json").stdout.splitlines())}
    assert (listed["my-task"]["package"], listed["my-task"]["summary"]) == ("my-task", "Name the first of two words.")
    assert listed["qa"]["summary"].startswith("A file of questions")

    checked = rl("check", "my-task/config.toml", "--model.name", tiny_model, "--inference.cpu_threads", 1).stdout
    assert names(checked, "my-task", "340 training", 40)
    assert "rewards: 0 0 0 0 0 0 0 0" in checked

    (source := tmp_path / "site" / "my_task" / "__init__.py").unlink()  # it is a hard link into uv's cache
    source.write_text("def broken(")
    assert names(rl("envs").stdout, "source", "can't be read")


@pytest.mark.quick
@pytest.mark.parametrize("name", ["My Task", "2048", "class", "json", "qa", "trainer", 'a"b', "", "mine"])
def test_a_name_that_would_not_work_is_refused_and_nothing_is_overwritten(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    with pytest.raises(ConfigError):
        main([name])
    assert [path.name for path in tmp_path.rglob("*")] == ["mine"]
