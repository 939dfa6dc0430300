"""`trainer CONFIG` and `torchrun -m trainer CONFIG`, as real processes."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from contracts.store import files
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from inflight_common.host.network import free_port
from inflight_common.runtime.waiting import Wait
from testkit.messages import names
from tests.trainer.support import assert_probe_holds, default_gradient, random_groups, start_trainer, write_step


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def start(tiny_model, folder):
    started = []

    def start(settings, env=os.environ, torchrun=None):
        env = {**env, "CUDA_VISIBLE_DEVICES": ""}
        started.append(start_trainer(tiny_model, folder.path, settings, torchrun, env=env, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def publish(folder, step, model, *trainers):
    write_step(folder.path, step, [random_groups(model, step, noise=0)])
    wait_until(lambda: folder.weights.newest() >= step, *trainers)


def wait_until(done, *trainers):
    def check():
        assert all(each.poll() in (None, 0) for each in trainers), [each.communicate()[0] for each in trainers]
        return done()

    Wait("the trainer", 200, "").block_until(check)


def ranks_of(trainer):
    return sorted(psutil.Process(trainer.pid).children(recursive=True), key=lambda process: process.pid)


def assert_ended(processes):
    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    Wait("the ranks to end", 60, "").block_until(lambda: all(map(ended, processes)))


def assert_a_struck_rank_ends(trainer, number, cause):
    ranks = ranks_of(trainer)
    ranks[1].send_signal(number)
    output = trainer.communicate(timeout=60)[0]
    assert trainer.returncode == 75
    assert names(output.splitlines()[-1], "error", "rank 1", cause)
    assert "Traceback" not in output
    assert_ended(ranks)


def test_kills_of_every_kind_leave_nothing_running_and_the_run_resumable(start, folder, plain_model):
    settings = {"trainer.ranks": 2, "trainer.lr": 1e-3, "checkpoint.interval": 2}
    trainer = start(settings)
    publish(folder, 1, plain_model, trainer)
    ranks = ranks_of(trainer)
    listed = {(each.role, each.pid) for each in folder.processes.alive()}
    assert listed == {("trainer", trainer.pid), *(("rank", each.pid) for each in ranks)}
    sockets = [each for process in [psutil.Process(trainer.pid), *ranks] for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    ranks[0].suspend()  # even a frozen rank must go
    trainer.kill()
    trainer.wait()
    assert_ended(ranks)

    trainer = start(settings)
    publish(folder, 2, plain_model, trainer)
    assert_a_struck_rank_ends(trainer, signal.SIGKILL, "SIGKILL")

    trainer = start({**settings, "cluster.heartbeat_timeout_s": 30})
    publish(folder, 3, plain_model, trainer)
    assert_a_struck_rank_ends(trainer, signal.SIGSTOP, "no heartbeat")

    trainer = start({**settings, "checkpoint.interval": 100})
    publish(folder, 4, plain_model, trainer)
    ranks = ranks_of(trainer)
    os.killpg(trainer.pid, signal.SIGINT)  # as a terminal does
    output = trainer.communicate(timeout=60)[0]
    assert trainer.returncode == 130
    assert names(output.splitlines()[-1], "stopped", "checkpoint", "step 4")
    assert files.numbered(folder.checkpoints) == [2, 4]
    assert_ended(ranks)
    assert_probe_holds(folder, 3)


def test_two_nodes_given_one_command_stream_a_step_and_get_one_ranks_gradient(start, folder, plain_model):
    settings = {"max_steps": 1, "trainer.nodes": 2, "trainer.rendezvous": f"127.0.0.1:{free_port()}"}
    groups = random_groups(plain_model, 0, noise=0)
    folder.batches.write_chunk(1, 0, groups[:2])
    nodes = [start(settings), start(settings)]
    log = folder.logs / "trainer.log"
    wait_until(lambda: log.exists() and "ready on 2" in log.read_text(), *nodes)
    assert {each.name for each in folder.processes.alive()} == {"trainer", "trainer-1", "rank-0", "rank-1"}
    folder.batches.write_chunk(1, 1, groups[2:])
    folder.batches.write_seal(Seal(step=1, chunks=2, groups=3))
    outputs = [node.communicate()[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    (row,) = folder.metrics.merged()
    expected = sum(each.square().sum() for each in default_gradient(plain_model, groups).values()) ** 0.5
    assert row["grad_norm"] == pytest.approx(expected.item(), rel=1e-4)
    assert row["logprob_gap_max"] < 1e-4
    assert min(row["mfu"], row["train_tokens_per_s"], row["peak_memory_bytes"]) > 0
    assert_probe_holds(folder, 1)


def test_the_ranks_config_error_arrives_as_one_line(start):
    trainer = start({"trainer.ranks": 2, "trainer.algorithm.loss": "absent:loss"})
    (line,) = trainer.communicate()[0].splitlines()
    assert trainer.returncode == 2
    assert 'error: trainer.algorithm.loss: can\'t load "absent:loss"' in line


def test_an_error_in_the_users_loss_is_final_and_names_its_line(start, folder, plain_model, tmp_path):
    (tmp_path / "mine.py").write_text("def loss(tokens, settings):\n    return tokens.logprobs.view(7, 7, 7, 7)\n")
    write_step(folder.path, 1, [random_groups(plain_model, 1, noise=0)])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([*sys.path, str(tmp_path)])}
    trainer = start({"trainer.ranks": 2, "trainer.algorithm.loss": "mine:loss"}, env)
    output = trainer.communicate()[0]
    assert trainer.returncode == 1
    assert f"{tmp_path / 'mine.py'}:2: RuntimeError: shape" in output.splitlines()[-1]


def test_a_stop_waits_for_a_checkpoint_that_outlasts_the_grace_period(start, folder, plain_model):
    trainer = start({"trainer.algorithm.loss": "tests.trainer.process.slow_disk:loss", "cluster.stop_timeout_s": 5})
    publish(folder, 1, plain_model, trainer)
    trainer.terminate()
    output = trainer.communicate(timeout=120)[0]
    assert files.numbered(folder.checkpoints) == [1], output
    assert len(list(folder.checkpoint(1).glob("shard_*"))) > 60, "at ten files a second, that took over 6 s"


def test_ranks_that_cannot_connect_say_why_and_are_not_restarted(start):
    trainer = start({"trainer.ranks": 2}, {**os.environ, "GLOO_SOCKET_IFNAME": "absent0"})
    output = trainer.communicate()[0]
    assert trainer.returncode == 1
    assert "absent0" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("settings", "message"), [({"trainer.lrr": 1}, "Did you mean lr?"), ({"trainer.nodes": 2}, "rendezvous")]
)
def test_a_bad_config_is_refused_before_torch_is_imported(start, settings, message):
    trainer = start(settings, {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    output = trainer.communicate()[0]
    assert trainer.returncode == 2
    assert message in output
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "pydantic" in imported
    assert "torch" not in imported


def torchrun_flags(ranks, *more):
    return [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *more]


def test_under_torchrun_a_sigterm_checkpoints_and_two_nodes_resume(start, folder, plain_model):
    trainer = start({"trainer.lr": 1e-3}, torchrun=torchrun_flags(2))
    publish(folder, 1, plain_model, trainer)
    ranks = ranks_of(trainer)
    assert {each.name for each in folder.processes.alive()} == {"trainer", "rank-0", "rank-1"}
    assert folder.starts.newest("trainer").as_config().trainer.ranks == 2
    trainer.terminate()
    output = trainer.communicate(timeout=60)[0]
    assert files.numbered(folder.checkpoints) == [1], output
    assert "error:" not in output
    assert_ended(ranks)

    flags, settings = torchrun_flags(1, "--nnodes=2"), {"max_steps": 2, "trainer.nodes": 2}
    write_step(folder.path, 2, [])  # an empty step publishes the checkpoint as it is
    nodes = [start(settings, torchrun=[*flags, f"--node-rank={node}"]) for node in range(2)]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert folder.weights.manifest(2).probe == folder.weights.manifest(1).probe
    assert files.numbered(folder.checkpoints) == [1, 2]


def test_under_torchrun_a_ranks_failure_is_printed_with_its_exit_code(start):
    trainer = start({"trainer.algorithm.loss": "absent:loss"}, torchrun=["--standalone", "--local-addr=127.0.0.1"])
    output = trainer.communicate()[0]
    assert trainer.returncode
    assert len([line for line in output.splitlines() if "error:" in line and "absent:loss" in line]) == 1, output
    assert "exitcode: 2" in output


@pytest.mark.parametrize(
    ("settings", "size", "facts"),
    [
        ({"trainer.ranks": 8}, 4, ["trainer.ranks", "8", "--nproc-per-node"]),
        ({"trainer.nodes": 1}, 4, ["trainer.nodes", "--nnodes"]),
        ({}, 3, ["--nproc-per-node"]),
    ],
)
def test_counts_that_differ_from_torchruns_are_refused(start, folder, settings, size, facts):
    counts = {"LOCAL_WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2", "WORLD_SIZE": str(size)}
    trainer = start(settings, {**os.environ, "TORCHELASTIC_RUN_ID": "none", **counts})
    (line,) = trainer.communicate()[0].splitlines()
    assert trainer.returncode == 2
    assert all(fact in line for fact in facts)
    assert not folder.path.exists()
