"""Train under a real Slurm, be stopped, requeued and resumed: `sudo .venv/bin/python scripts/clusters/slurm.py`."""

import argparse
import os
import re
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import psutil

from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait
from inflight_rl.slurm.job import output_file
from scripts.clusters.hosts import make_hosts, run, run_isolated
from scripts.clusters.slurm_daemons import PROGRAMS, start_slurm
from scripts.clusters.trial import STEPS, check_result, prepare, require

_DEADLINE_S = 600
_GRACE_S = 120
_FOLDER = 'it\'s a "run" #1 $HOME %j'  # what a job script would trip over


class Job:
    def __init__(self, job_id: str, folder: RunFolder) -> None:
        self.id = job_id
        self.folder = folder

    def field(self, name: str) -> str:
        return str(re.findall(rf"\b{name}=(\S*)", run("scontrol", "show", "job", self.id))[0])  # of its first component

    def wait_for(self, what: str, done: Callable[[], object]) -> None:
        def done_unless_failed() -> object:
            state = self.field("JobState")
            if state not in ("PENDING", "RUNNING", "COMPLETING", "PREEMPTED", "REQUEUED") and not done():
                raise RunError(f"the job is {state} before {what}:\n{output_file(self.folder).read_text()}")
            return done()

        Wait(what, _DEADLINE_S, "").block_until(done_unless_failed, poll_s=0.5)


def main(scratch: Path, stop: str, workers: bool) -> None:
    start_slurm(
        make_hosts(["node1", "node2", "node3", "cpu1"], scratch), scratch / "slurm", _GRACE_S * (stop == "grace-time")
    )
    folder = RunFolder(scratch / _FOLDER)
    slurm = {"inference_nodes": 1, "gpus_per_node": 1, "time": "30:00"}
    slurm |= {"worker_nodes": 1, "worker_partition": "cpu"} if workers else {}
    slow = {"env": [{"id": "testkit.envs.echo", "args": {"delay_s": 0.5}}]}  # or it might end before it is stopped
    if workers:
        slow = {"listen": "0.0.0.0:7000", "env": [slow["env"][0] | {"joined_only": True}]}
    cluster = {"slurm": slurm, "heartbeat_timeout_s": 3600}  # or the part that `_stop` freezes would be restarted
    config_file = prepare(scratch, output_dir=str(folder.path), orchestrator=slow, cluster=cluster)
    train = python_command("inflight_rl", "train", str(config_file))
    job = Job(re.findall(r"job ([0-9]+)", run(*train))[0], folder)
    again = subprocess.run(train, capture_output=True)
    require(again.returncode == 2, f"job {job.id} is submitted, and a second one is refused")

    job.wait_for("a checkpoint", lambda: files.numbered(folder.checkpoints))
    placed = {(process.host, process.role) for process in folder.processes.alive()}
    _stop(job, stop)
    job.wait_for("a requeue", lambda: job.field("Restarts") == "1" and not folder.processes.alive())
    reached = folder.weights.newest()
    if stop == "time-limit":
        run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={slurm['time']}")
    job.wait_for("the end of the run", lambda: job.field("JobState") == "COMPLETED")

    output = output_file(folder).read_text()
    print(output)
    wanted = {("node1", "orchestrator"), ("node1", "trainer"), ("node2", "trainer"), ("node3", "inference")}
    require(placed >= wanted, "two nodes trained, and the third served")
    if workers:
        require(output.count("has joined, for") == 2, "a node with no GPU ran the environment, before and after")
    require(0 < reached < STEPS, f"the job was stopped by {stop} at step {reached}, and requeued")
    require(f"resuming after step {reached}\n" in output, "it resumed there")
    check_result(config_file)
    require(not _pythons(), "no process of the job is left")
    require("This run finished" in run(*train), "a finished run is not submitted again")


def _stop(job: Job, how: str) -> None:
    if how != "time-limit":
        run("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
        return
    # Slurm looks at time limits every 30 s, and the run must not finish first.
    os.kill(next(each.pid for each in job.folder.processes.alive() if each.role == "orchestrator"), signal.SIGSTOP)
    minutes_run = int(job.field("RunTime").split(":")[1])
    run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={minutes_run + 2}")


def _pythons() -> list[psutil.Process]:
    others = [each for each in psutil.Process().children(recursive=True) if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in others if each.exe() == psutil.Process().exe()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stop", choices=["pre-emption", "grace-time", "time-limit"], default="pre-emption")
    parser.add_argument("--workers", action="store_true", help="run the environment on a node with no GPU")
    arguments = parser.parse_args()
    run_isolated(lambda scratch: main(scratch, arguments.stop, arguments.workers), PROGRAMS)
