"""A Slurm cluster from Debian's packages: a controller here, and a node on each host."""

import os
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from inflight_common.runtime.waiting import Wait
from scripts.clusters.hosts import HEAD, Host, run

PROGRAMS = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "munged": "munge"}

_CONFIG = """\
ClusterName=staged
SlurmctldHost={head}
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# A requeued job waits for its old credentials to expire, by default for two minutes.
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=2,bf_interval=2
NodeName={nodes} CPUs=2 RealMemory=1000 Gres=gpu:1
NodeName={cpu_node} CPUs=2 RealMemory=1000
PartitionName=cpu Nodes={cpu_node}
PartitionName=spot Nodes={nodes} PriorityTier=1 GraceTime={grace_s} Default=YES
PartitionName=urgent Nodes={nodes} PriorityTier=2
"""


def start_slurm(hosts: Sequence[Host], folder: Path, grace_s: int) -> None:
    """Jobs in the partition `urgent` pre-empt those in `spot`, after a warning of `grace_s` unless that is 0."""
    (folder / "state").mkdir(parents=True)
    nodes = {"nodes": ",".join(host.name for host in hosts[:-1]), "cpu_node": hosts[-1].name}  # the last has no GPU
    (folder / "slurm.conf").write_text(_CONFIG.format(head=HEAD, folder=folder, grace_s=grace_s, **nodes))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but version 2 would ask for systemd
    # Slurm hands out any device file as a GPU. That tests the job's requests; the training runs on the CPU.
    os.mknod("/run/gpu0", stat.S_IFCHR | 0o666, Path(os.devnull).stat().st_rdev)
    (folder / "gres.conf").write_text(f"NodeName={nodes['nodes']} Name=gpu File=/run/gpu0\n")
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    _start_munge(folder)
    with (folder / "controller.log").open("ab") as log:
        subprocess.Popen(["slurmctld", "-D"], stdout=log, stderr=log)
    for host in hosts:
        (folder / host.name).mkdir()
        host.start(["slurmd", "-D"], folder / f"{host.name}.log")
    wait = Wait("Slurm's nodes to come up", 90, f"See the logs in {folder}.")
    wait.block_until(lambda: set(run("sinfo", "--noheader", "--format=%T").split()) == {"idle"}, poll_s=1)


def _start_munge(folder: Path) -> None:
    Path("/run/munge").mkdir()
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    run("munged", "--force", f"--key-file={key}", f"--log-file={folder}/munge.log", f"--seed-file={folder}/munge.seed")
