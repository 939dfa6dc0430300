"""Restarts, with real reapers and parts that do no work."""

import os
import signal
import threading
from collections import Counter
from dataclasses import replace

import psutil
import pytest
from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.preloading import CAN_FORK
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from inflight_rl.slurm import allocation
from inflight_rl.supervisor.supervisor import Supervisor
from testkit.idle_part import IdlePart
from testkit.messages import names, naming

pytestmark = pytest.mark.timeout(120)


class Bench:
    def __init__(self, path):
        self.folder, self.warnings = RunFolder(path), []

    def part(self, role, *fates, **variables):
        return IdlePart(role, [str(self.folder.path), *fates], variables)

    def run(self, *parts, supervise=Supervisor.run, **cluster):
        settings = {"output_dir": self.folder.path, "model": {"name": "any"}}
        config = Config.model_validate({**settings, "cluster": {"restart_backoff_s": 0.01, **cluster}})
        with RunFolder.claim(config).processes.hold("supervisor") as listing:
            return supervise(Supervisor(config, self.folder, listing), parts)

    @property
    def lives(self):
        return Counter((self.folder.path / "lives").read_text().split())


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    sink = logger.add(lambda line: bench.warnings.append(line.record["message"]), level="WARNING")
    yield bench
    logger.remove(sink)
    vitals.state = "starting"
    assert bench.folder.processes.alive() == []


def test_a_part_that_dies_is_restarted_ever_later_while_the_others_go_on(bench):
    trainer = bench.part("trainer", "SIGKILL", "SIGTERM", "raise", "raise-in-task", "DamagedFileError", "finish")
    assert bench.run(bench.part("inference", "idle"), trainer, bench.part("orchestrator", "idle")) == 0
    assert bench.lives == {"trainer": 6, "inference": 1, "orchestrator": 1}
    causes = [
        ["SIGKILL"],
        ["signal from outside"],
        ["KeyError: 'a bug'", "idle_part.py"],
        ["AssertionError: two lines"],
        ["its own words"],
    ]
    for restart, (line, cause) in enumerate(zip(bench.warnings, causes, strict=True)):
        assert names(line, "trainer", *cause, f"{0.01 * 2**restart:g} s", f"{restart + 1} of 5")


def test_the_budget_recovers_with_progress_and_ends_the_run_without(bench):
    trainer = bench.part("trainer", "SIGKILL", "step-SIGKILL", "SIGKILL")
    with pytest.raises(RunError, match=naming("trainer", "SIGKILL", "cluster.max_restarts")) as caught:
        bench.run(trainer, max_restarts=1)
    assert (caught.value.exit_code, bench.lives) == (1, {"trainer": 3})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fate", "code", "words"),
    [
        ("ConfigError", 2, "its own words"),
        ("DiskFullError", 3, "its own words"),
        ("RunError", 1, "its own words"),
        ("raise-early", 1, "KeyError: 'a bug'"),
    ],
)
def test_a_failure_that_would_repeat_is_not_retried(bench, fate, code, words):
    with pytest.raises(RunError, match=f"the orchestrator failed: {words}") as caught:
        bench.run(bench.part("orchestrator", fate))
    assert (caught.value.exit_code, bench.lives) == (code, {"orchestrator": 1})


@pytest.mark.parametrize(("preempted", "code", "lives"), [("None", 0, 2), ("2030-01-01T00:00:00", 130, 1)])
def test_a_slurm_job_restarts_a_part_unless_it_is_being_preempted(bench, monkeypatch, preempted, code, lives):
    asked = []

    def ask_slurm(*command):
        asked.append(command)
        return f"JobState=RUNNING PreemptTime={preempted}"

    def supervise(supervisor, parts):
        return allocation.supervise_job(supervisor, bench.folder, parts)

    monkeypatch.setattr(allocation, "ask_slurm", ask_slurm)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert bench.run(bench.part("trainer", "SIGTERM", "finish"), supervise=supervise) == code
    assert bench.lives == {"trainer": lives}
    assert (("scontrol", "requeue", "7") in asked) == (code == 130)


@pytest.mark.parametrize(("number", "whole"), [(signal.SIGTERM, True), (signal.SIGUSR1, False)])
def test_a_stop_waits_for_a_save_that_gets_on_but_not_beyond_a_time_limit(bench, number, whole):
    def supervise(supervisor, parts):
        return supervisor.run(parts, {signal.SIGUSR1: 0.5})

    trainer = bench.part("trainer", "save-25", SUPERVISOR=str(os.getpid()), SIGNAL=str(int(number)))
    assert bench.run(trainer, supervise=supervise, stop_timeout_s=1.5) == 130
    assert (len(list(bench.folder.checkpoints.glob("*/*"))) == 25) == whole


def test_a_trainer_that_has_finished_is_started_again_while_a_batch_lacks_its_weights(bench):
    bench.folder.batches.write_chunk(2, 0, [])
    trainer = bench.part("trainer", "step-leave", "step-finish")
    assert bench.run(trainer, bench.part("orchestrator", "idle"), max_restarts=0) == 0
    assert bench.lives == {"trainer": 2, "orchestrator": 1}


def test_a_stopped_part_and_a_hung_loop_are_found_by_their_silence(bench):
    orchestrator = bench.part("orchestrator", "stop-early", "SIGSTOP", "hang", "finish")
    assert bench.run(orchestrator, heartbeat_timeout_s=6) == 0
    assert len(bench.warnings) >= 3
    assert all(names(line, "orchestrator", "heartbeat") for line in bench.warnings)


def test_the_trainers_nodes_are_restarted_together_and_readers_see_it(bench):
    seen = []

    def restarting():
        seen[:] = [(each.role, each.state, each.restarts) for each in bench.folder.processes.overview() if not each.pid]
        return seen == [("trainer", "restarting", 1)] * 2 and bench.folder.processes.is_restarting("trainer")

    reader = threading.Thread(target=Wait("the restart", 60, "").block_until, args=[restarting], daemon=True)
    reader.start()
    nodes = bench.part("trainer", "SIGKILL", "finish"), bench.part("trainer", "idle", IDLE_NAME="trainer-1")
    assert bench.run(*nodes, restart_backoff_s=2) == 0
    assert seen == [("trainer", "restarting", 1)] * 2
    assert bench.folder.processes.last("trainer-1").restarts == 1


@pytest.mark.skipif(not CAN_FORK, reason="nothing is forked here")
def test_parts_share_one_import_and_a_restart_is_a_new_process(bench):
    def part(role, *fates):
        return replace(bench.part(role, *fates), preloads=["wave"])

    assert bench.run(part("inference", "idle"), part("trainer", "raise", "finish")) == 0
    assert names(bench.warnings[0], "trainer", "KeyError: 'a bug'")
    assert bench.lives == {"inference+wave": 1, "trainer+wave": 1, "trainer": 1}


@pytest.mark.skipif(not CAN_FORK, reason="nothing is forked here")
def test_a_failure_does_not_wait_for_an_import(bench, tmp_path_factory, monkeypatch):
    ((modules := tmp_path_factory.mktemp("modules")) / "endless.py").write_text("import time; time.sleep(1000)")
    monkeypatch.setenv("PYTHONPATH", str(modules), prepend=os.pathsep)
    waiting = [replace(bench.part(role, "idle"), preloads=["endless"]) for role in ("inference", "trainer")]
    before = psutil.Process().children(recursive=True)
    with pytest.raises(RunError, match=naming("orchestrator", "its own words")):
        bench.run(*waiting, bench.part("orchestrator", "ConfigError"))
    assert set(psutil.Process().children(recursive=True)) <= set(before)
