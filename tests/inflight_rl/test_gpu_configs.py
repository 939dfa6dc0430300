"""The shipped GPU configs: they fit the hardware they are named for, and their environments train."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from contracts.config import load_config
from inflight_common.host.network import free_port
from inflight_rl.launch.local import local_parts
from testkit import ROOT
from testkit.runs import rl, rl_lines
from tests.envs.support import provide_reasoning_gym

CONFIGS = ROOT / "configs"


@pytest.mark.parametrize(
    ("name", "gpus", "expected"), [("1gpu", "0", ["0", "0"]), ("8gpu", "01234567", ["0,1,2,3", "4,5,6,7"])]
)
def test_a_config_uses_all_the_gpus_of_its_host(name, gpus, expected):
    config = load_config(CONFIGS / f"{name}.toml", ["--inference.kv_cache_gib=1"])
    server, trainer, _ = local_parts(config, [], list(gpus))
    assert [part.variables["CUDA_VISIBLE_DEVICES"] for part in (server, trainer)] == expected


def test_the_cluster_config_asks_for_four_nodes():
    assert "#SBATCH --nodes=4\n" in rl("train", CONFIGS / "4nodes.toml", "--dry-run").stdout


@pytest.fixture
def reasoning_gym_for_workers(tmp_path_factory, monkeypatch):
    """At the end of their search path, so that its dependencies hide none of ours."""
    provide_reasoning_gym()
    packages = Path(find_spec("reasoning_gym").origin).parents[1]
    hook = tmp_path_factory.mktemp("site")
    (hook / "sitecustomize.py").write_text(f"import sys\nsys.path.append({str(packages)!r})\n")
    monkeypatch.setenv("PYTHONPATH", str(hook), prepend=os.pathsep)


@pytest.mark.usefixtures("reasoning_gym_for_workers")
@pytest.mark.parametrize("name", ["1gpu", "8gpu", "4nodes"])
def test_a_configs_environments_train_the_tiny_model(name, tiny_model, tmp_path):
    path = CONFIGS / f"{name}.toml"
    envs = load_config(path).orchestrator.env
    smaller = {
        "output_dir": tmp_path,
        "max_steps": 2,
        "model.name": tiny_model,
        "model.max_seq_len": 2048,
        "orchestrator.batch_size": 8,
        "orchestrator.rollouts_per_example": 2,
        "orchestrator.max_inflight_rollouts": 8,
        "orchestrator.eval.num_examples": 2,
        **{f"orchestrator.env.{index}.sampling.max_tokens": 8 for index in range(len(envs))},
        "inference.port": free_port(),
        "inference.backend": "embedded",
        "inference.vllm.tensor_parallel_size": 1,
        "trainer.nodes": 1,
        "trainer.ranks": 1,
        "trainer.sharding": "full",
        "cluster.slurm": "null",
    }
    rl("train", path, *(f"--{key}={value}" for key, value in smaller.items()))

    names = {env.label for env in envs}
    trained = {(line["step"], line["env"]) for line in rl_lines("rollouts", tmp_path)}
    assert trained == {(step, env) for step in (1, 2) for env in names}
    last = rl_lines("metrics", tmp_path)[-1]
    assert (last["step"], set(last["eval"]), last["failures"]) == (2, names, 0)
