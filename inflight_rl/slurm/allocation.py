"""Inside the job: which node runs what, and when the job puts itself back in the queue."""

import json
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from loguru import logger

from contracts.config import Config
from contracts.config.cluster import SlurmConfig
from contracts.config.orchestrator import host_and_port
from contracts.joining.messages import KEY_VARIABLE
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, ExitCode, RunError
from inflight_common.runtime.waiting import Wait
from inflight_rl.slurm.client import ask_slurm
from inflight_rl.slurm.job import longest_stop_s, node_count
from inflight_rl.supervisor.part import Part
from inflight_rl.supervisor.supervisor import Supervisor

_TIME_IS_UP = signal.SIGUSR1  # the job's script asks Slurm for it
_WITHOUT_GPUS = ("env", "-u", "SLURM_GPUS_PER_NODE")  # srun would ask for those of the first component
_LOCK_LEASE_S = 300  # NFS keeps a dead host's locks for about 90 s


@dataclass(frozen=True)
class Node:
    name: str
    address: str


def check_in_job(config: Config) -> None:
    if not config.cluster.slurm or "SLURM_JOB_ID" not in os.environ:
        raise ConfigError("--in-job is for a config with [cluster.slurm], inside a Slurm job. Leave it out.")


def allocated_nodes(variable: str = "SLURM_JOB_NODELIST") -> list[Node]:
    listed = os.environ[variable]
    # A node's name in Slurm need not be one that resolves.
    described = ask_slurm("sinfo", "--all", "--Node", "--noheader", "--format=%N %o", f"--nodes={listed}")
    addresses = dict(line.split() for line in described.splitlines())
    return [
        Node(name, addresses.get(name, name)) for name in ask_slurm("scontrol", "show", "hostnames", listed).split()
    ]


def node_parts(config: Config, slurm: SlurmConfig, arguments: Sequence[str], nodes: Sequence[Node]) -> list[Part]:
    if len(nodes) != node_count(config, slurm):
        raise ConfigError(
            f"the job has {len(nodes)} nodes, but trainer.nodes is {config.trainer.nodes} "
            f"and cluster.slurm.inference_nodes is {slurm.inference_nodes}. Make them agree."
        )
    training, serving = nodes[: config.trainer.nodes], nodes[config.trainer.nodes :]
    arguments = list(arguments)
    if slurm.gpus_per_node and "ranks" not in config.trainer.model_fields_set:
        arguments.append(f"--trainer.ranks={slurm.gpus_per_node}")
    if serving and "host" not in config.inference.model_fields_set:
        arguments.append("--inference.host=0.0.0.0")
    if len(training) > 1:
        arguments.append(f"--trainer.rendezvous={training[0].address}:{slurm.rendezvous_port}")
    urls = [config.inference.model_copy(update={"host": node.address}).server_urls[0] for node in serving]
    return [
        *(_on_node(node, "inference", arguments) for node in serving),
        *(_on_node(node, "trainer", arguments) for node in training),
        Part("orchestrator", [*arguments, f"--inference.urls={json.dumps(urls)}"] if urls else arguments),
    ]


def worker_parts(config: Config, key: str) -> list[Part]:
    """On the nodes of the job's second component. They join the orchestrator, which is on the job's first node."""
    arguments = [f"--join=http://{allocated_nodes()[0].address}:{host_and_port(config.orchestrator.listen or '')[1]}"]
    parts = [_on_node(node, "worker", arguments) for node in allocated_nodes("SLURM_JOB_NODELIST_HET_GROUP_1")]
    return [
        replace(part, variables={KEY_VARIABLE: key}, launcher=[*_WITHOUT_GPUS, *part.launcher, "--het-group=1"])
        for part in parts
    ]


def _on_node(node: Node, role: str, arguments: Sequence[str]) -> Part:
    place = ["--nodes=1", "--ntasks=1", f"--nodelist={node.name}", "--whole", "--overlap", "--cpu-bind=none"]
    srun = ["srun", *place, "--export=ALL", "--quiet", f"--job-name={role}"]
    return Part(role, arguments, host=node.name, launcher=srun)


def wait_for_earlier_attempt(folder: RunFolder) -> None:
    if int(os.environ.get("SLURM_RESTART_COUNT", "0")):
        wait = Wait("the job's earlier attempt to let go of the run folder", _LOCK_LEASE_S, "See `rl status`.")
        wait.block_until(lambda: not folder.processes.alive(), poll_s=1)


def supervise_job(supervisor: Supervisor, folder: RunFolder, parts: Sequence[Part]) -> ExitCode:
    """Slurm requeues a job that it kills. One that ends by itself on Slurm's warning has to ask for that."""
    checkpoints, config = files.numbered(folder.checkpoints), supervisor.config
    left_s = longest_stop_s(config, config.cluster.slurm or SlurmConfig())
    try:
        # In the grace time Slurm signals the parts, and not this process.
        code = supervisor.run(parts, {_TIME_IS_UP: left_s}, may_restart=lambda: not _in_grace_time())
    except RunError:
        if not _in_grace_time():
            raise
        code = ExitCode.INTERRUPTED
    if code == ExitCode.FINISHED:
        return code
    if _in_grace_time():
        _requeue("it is pre-empted")
    elif _TIME_IS_UP in supervisor.signals:
        if files.numbered(folder.checkpoints) == checkpoints:
            raise RunError(
                "the job's time ran out before a new checkpoint, so a requeue would get no further. "
                "Raise cluster.slurm.time, or lower checkpoint.interval."
            )
        _requeue("its time is up")
    return code


def _in_grace_time() -> bool:
    try:
        job = ask_slurm("scontrol", "show", "job", os.environ["SLURM_JOB_ID"])
    except RunError as error:
        logger.warning("can't tell whether the job is pre-empted: {}", error)
        return False
    return bool(re.search(r"\bJobState=RUNNING\b", job) and re.search(r"\bPreemptTime=[0-9]", job))


def _requeue(reason: str) -> None:
    logger.info("requeueing the job, because {}", reason)
    ask_slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
