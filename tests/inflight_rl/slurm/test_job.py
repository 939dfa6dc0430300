"""What needs no Slurm. scripts/clusters/slurm.py runs the job under a real one."""

import json
import shlex
import subprocess
import sys

import pytest

from contracts.config import load_config
from inflight_common.errors import ConfigError
from inflight_rl.commands import train
from inflight_rl.slurm.allocation import Node, node_parts
from inflight_rl.slurm.client import ask_slurm
from testkit.messages import naming

pytestmark = pytest.mark.quick

TEXT = 'output_dir = "run"\nmodel.name = "m"\ntrainer.nodes = 2\ncluster.slurm.inference_nodes = 2\n'
NODES = [Node(f"n{number}", f"n{number}-ib") for number in range(4)]
AWKWARD = 'it\'s "a" $(touch made) `touch made` #1 %j'


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    (tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(tmp_path / AWKWARD)
    path = tmp_path / AWKWARD / "run.toml"
    path.write_text(TEXT)
    return path


@pytest.fixture
def dry_run(config_file, capsys):
    def dry_run(*overrides):
        train.main([str(config_file), "--dry-run", *overrides])
        return capsys.readouterr().out

    return dry_run


def directives(script):
    return [word for line in script.splitlines() if line.startswith("#SBATCH") for word in shlex.split(line)[1:]]


def test_a_dry_run_prints_the_job_and_writes_nothing(dry_run, config_file):
    script = dry_run("--cluster.slurm", '{inference_nodes=3, time="2-00:00:00", partition="a b", options=["--qos=x"]}')
    wanted = {"--nodes=5", "--gpus-per-node=8", "--requeue", "--time=2-00:00:00", "--partition=a b", "--qos=x"}
    assert wanted <= set(directives(script))
    assert f"--output={str(config_file.parent).replace('%', '%%')}/run/logs/slurm.log" in directives(script)
    assert list(config_file.parent.iterdir()) == [config_file]


@pytest.mark.parametrize(
    ("slurm", "saving_s"),
    [
        ("", 0),
        ('time="20"', 120),
        ('time="20:30"', 123),
        ('time="1:00:00"', 360),
        ('time="0-1"', 360),
        ('time="2-00:00:00"', 600),
        ('time="20", checkpoint_time_s=7', 7),
    ],
)
def test_slurms_warning_leaves_time_for_a_large_checkpoint(dry_run, slurm, saving_s):
    script = dry_run("--cluster.slurm", f"{{{', '.join(filter(None, ['inference_nodes=2', slurm]))}}}")
    assert f"--signal=B:USR1@{30 + saving_s + 60}" in directives(script)


def test_bash_takes_paths_and_values_as_text(dry_run, config_file, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([os.getcwd(), *sys.argv]))")
    python.chmod(0o755)
    overrides = ["--model.name", f"{AWKWARD}\ntouch made", "--cluster.slurm.setup", '["echo set up"]']
    script = dry_run(*overrides).replace(f"exec {shlex.quote(sys.executable)}", f"exec {python}")

    done = subprocess.run(["bash"], input=script, cwd=tmp_path, capture_output=True, text=True, check=True)
    setup, seen = done.stdout.splitlines()
    folder, *words = json.loads(seen)
    assert (setup, folder) == ("set up", str(config_file.parent))
    assert words[words.index("train") :] == ["train", "--in-job", str(config_file), *overrides]
    assert not list(tmp_path.rglob("made"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["--cluster.slurm.partition", "a\ntouch made"], "one line of text"),
        (["--cluster.slurm.options", '["--qos high"]'], "long form"),
        (["--cluster.slurm.time", "2h"], "cluster.slurm.time"),
        (["--output_dir", "a\nb"], "Slurm can't write"),
        (["--cluster.slurm.inference_nodes", "0"], "exactly one"),
        (["--inference.urls", '["http://127.0.0.1:1/v1"]'], "exactly one"),
        (["--trainer.ranks", "9"], naming("trainer.ranks", 9, "cluster.slurm.gpus_per_node", 8)),
        (["--trainer.rendezvous", "a:1"], "Slurm chooses the hosts"),
        (["--cluster.inference_gpus", "2"], "whole nodes"),
        (["--trainer", "{ranks=2, nodes=1}", "--cluster.slurm", "{gpus_per_node=1, inference_nodes=0}"], "only 1 GPU"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_queues(dry_run, overrides, message):
    with pytest.raises(ConfigError, match=message):
        dry_run(*overrides)


def test_trainers_meet_on_the_first_node_and_the_others_serve(config_file):
    config = load_config(config_file)
    parts = node_parts(config, config.cluster.slurm, [], NODES)
    seen = {(part.role, part.host): load_config(config_file, part.arguments) for part in parts}
    assert set(seen) == {
        ("trainer", "n0"),
        ("trainer", "n1"),
        ("inference", "n2"),
        ("inference", "n3"),
        ("orchestrator", None),
    }
    assert all(f"--nodelist={part.host}" in part.launcher for part in parts if part.host)
    trainer = seen["trainer", "n1"].trainer
    assert (trainer.nodes, trainer.ranks, trainer.rendezvous) == (2, 8, "n0-ib:29500")
    assert seen["inference", "n2"].inference.host == "0.0.0.0"
    assert seen["orchestrator", None].inference.urls == ["http://n2-ib:8000/v1", "http://n3-ib:8000/v1"]


def test_an_allocation_of_another_size_is_refused(config_file):
    config = load_config(config_file)
    with pytest.raises(ConfigError, match="the job has 3 nodes"):
        node_parts(config, config.cluster.slurm, [], NODES[:3])


def test_a_host_without_slurm_is_told_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"has no sbatch.*login node"):
        ask_slurm("sbatch")
