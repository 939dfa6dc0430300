"""`rl train` with its real parts and the tiny model."""

import os
import re
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from contracts.config import load_config
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.host.network import check_port
from inflight_common.runtime.waiting import Wait
from testkit.chaos.launch import Launch
from testkit.messages import names
from testkit.runs import Part, rl, rl_lines, write_config


class Training(Launch):
    def __init__(self, config_file, **options):
        self.config = load_config(config_file)
        self.folder = RunFolder(self.config.output_dir)
        super().__init__(config_file, **options)

    def wait_for(self, done):
        Wait("the run", 200, "").block_until(lambda: done() or self.process.poll() is not None, poll_s=0.1)
        assert done(), self.output

    def wait_for_step(self):
        self.wait_for(self.folder.weights.newest)

    def wait_for_parts(self):
        self.wait_for(lambda: "orchestrator" in self.listed())

    def listed(self):
        return {each.role: psutil.Process(each.pid) for each in self.folder.processes.alive()}

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def assert_ends(self, code, *facts):
        assert self.process.wait(100) == code, self.output
        assert names(self.last_line, *facts), self.output
        self.assert_nothing_is_left()

    def assert_nothing_is_left(self):
        assert self.processes() == []
        assert self.folder.processes.alive() == []
        check_port(self.config.inference.host, self.config.inference.port)


@pytest.fixture
def start(tmp_path, tiny_model):
    started = []

    def start(preexec_fn=None, **changes):
        config_file = write_config(tmp_path, tiny_model, **{"max_steps": None, **changes})
        started.append(Training(config_file, preexec_fn=preexec_fn))
        return started[-1]

    yield start
    for training in started:
        training.kill()


@pytest.mark.quick
def test_a_run_finishes_and_a_second_start_only_says_so(start, tmp_path):
    training = start(max_steps=2, orchestrator={"eval": {}})
    training.wait_for_parts()
    second = rl("train", tmp_path / "config.toml", check=False)
    assert second.returncode == 2
    assert names(second.stderr, "in use", "supervisor", training.process.pid)
    assert training.process.wait(200) == 0, training.output
    assert str(training.folder.weights.folder(2)) in training.output
    assert "Traceback" not in training.output
    # Only the log would tell if a library's new release could no longer be forked.
    assert "not the preloader" not in (training.folder.logs / "supervisor.log").read_text()
    training.assert_nothing_is_left()
    (status,) = rl_lines("status", training.folder.path, "--json")
    assert (status["step"], status["processes"]) == (2, [])

    logs = {path: path.read_bytes() for path in training.folder.logs.iterdir()}
    assert names(rl("train", tmp_path / "config.toml").stdout, "finished", "step 2")
    assert {path: path.read_bytes() for path in training.folder.logs.iterdir()} == logs


def test_an_interrupted_run_checkpoints_leaves_nothing_and_resumes(start):
    training = start(checkpoint={"interval": 10**6})
    training.wait_for_step()
    training.press_ctrl_c()
    assert training.process.wait(100) == 130, training.output
    # Only warnings about the run's health may follow.
    assert re.search(r"same command resumes.*\n(Warning: .*\n)*\Z", training.output), training.output
    training.assert_nothing_is_left()
    step = training.folder.weights.newest()
    assert files.numbered(training.folder.checkpoints) == [step]

    again = start(checkpoint={"interval": 10**6})
    again.wait_for(lambda: again.folder.weights.newest() > step)
    assert names(again.output, "resuming", f"step {step}", "0 steps", "replay")
    again.process.kill()
    Wait("the parts to end", 60, "").block_until(lambda: not again.processes(), poll_s=0.2)
    again.assert_nothing_is_left()


def test_losing_every_server_after_an_update_ends_the_run_and_names_the_cause(start, tmp_path, tiny_model):
    config_file = write_config(tmp_path, tiny_model)
    inference = load_config(config_file).inference
    shutil.copy(config_file, own_file := tmp_path / "server.toml")
    with Part("inference", own_file) as server:
        training = start(inference={"urls": inference.server_urls, "health_timeout_s": 6, "outage_timeout_s": 2})
        log = training.folder.logs / "orchestrator.log"
        training.wait_for(lambda: log.exists() and re.search("serves version [1-9]", log.read_text()))
        server.process.send_signal(signal.SIGSTOP)  # it refuses no connection, and answers none
        training.process.wait(100)
    training.assert_ends(1, "inference server", "inference.outage_timeout_s")
    assert inference.own_url in training.last_line
    assert "Restarting" not in training.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_a_run_that_is_starting(start, number):
    training = start(cluster={"stop_timeout_s": 1000})  # no part may need that long
    training.wait_for_parts()
    training.process.send_signal(number)
    training.assert_ends(130, "stopped at step")


def test_a_second_ctrl_c_does_not_wait_for_deaf_parts(start):
    training = start(
        lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]), cluster={"stop_timeout_s": 1000}
    )
    training.wait_for_parts()
    training.press_ctrl_c()
    training.wait_for(lambda: "Another Ctrl-C" in training.output)
    with pytest.raises(subprocess.TimeoutExpired):
        training.process.wait(1)
    training.press_ctrl_c()
    training.assert_ends(130, "stopped at step")


def test_a_mistake_that_only_a_part_can_see_is_the_last_line(start, monkeypatch):
    monkeypatch.setenv("LOGURU_COLORIZE", "1")
    training = start(orchestrator={"env": [{"id": "testkit.envs.echo", "args": {"trian": 1}}]})
    training.assert_ends(2, "the orchestrator failed: ")
    assert "trian" in training.output.splitlines()[-1]
    assert "x1b" not in training.output.splitlines()[-1]


def assert_refused(config_file, overrides, *facts):
    result = rl("train", config_file, *overrides, check=False)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert names(line, *facts)
    assert not list(config_file.parent.glob("*/logs/*"))  # no part has started


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["--trainer.rnaks", "2"], "Did you mean ranks?"),
        (["--orchestrator.batch_size", "18"], "16 or 20"),
        (["--orchestrator.env.0.id", "word-recal"], "Did you mean word-recall?"),
        (["--model.name", "./missing"], "/missing"),
        (["--in-job"], "inside a Slurm job"),
    ],
)
def test_a_mistake_stops_the_start(tmp_path, tiny_model, overrides, message):
    assert_refused(write_config(tmp_path, tiny_model), overrides, message)


def test_a_used_port_stops_the_start(tmp_path, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        overrides = ["--inference.port", holder.getsockname()[1]]
        assert_refused(write_config(tmp_path, tiny_model), overrides, "--inference.port")


def test_another_runs_folder_stops_the_start(tmp_path, tiny_model):
    config_file = write_config(tmp_path, tiny_model)
    folder = RunFolder.claim(load_config(config_file))
    with folder.processes.hold("trainer"):
        assert_refused(config_file, [], "in use", "trainer", os.getpid())
    folder.weights.folder(1).mkdir(parents=True)
    assert_refused(config_file, ["--seed", "1"], "another run", "seed", 0, 1)


@pytest.mark.gpu
def test_the_parts_train_on_one_shared_gpu(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    training = start(max_steps=3, inference={"backend": "embedded", "cpu_threads": None}, trainer={"cpu_threads": None})
    assert training.process.wait(280) == 0, training.output
    assert training.output.count(" on GPU ") >= 2
    assert training.folder.weights.manifest(3).dtype == "bfloat16"
    training.assert_nothing_is_left()
