"""Writes the job's script, and submits it."""

import hashlib
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from contracts.config import Config
from contracts.config.cluster import SlurmConfig
from contracts.config.orchestrator import OrchestratorConfig
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_common.runtime.process import python_command
from inflight_rl.launch.local import local_parts
from inflight_rl.slurm.client import ask_slurm

_REQUEUE_MARGIN_S = 60
_CHECKPOINT_TIME_S = 600


def node_count(config: Config, slurm: SlurmConfig) -> int:
    return config.trainer.nodes + slurm.inference_nodes


def longest_stop_s(config: Config, slurm: SlurmConfig) -> int:
    """The time limit does not wait for a save, so the stop before it has to start early enough."""
    saving_s = slurm.checkpoint_time_s
    if saving_s is None:
        saving_s = min(_CHECKPOINT_TIME_S, _seconds(slurm.time or "0") / 10)
    return math.ceil(config.cluster.stop_timeout_s + saving_s)


def _seconds(time: str) -> int:
    """Slurm reads M, M:S and H:M:S, and after days D-H, D-H:M and D-H:M:S."""
    days, _, rest = time.rpartition("-")
    numbers = [int(number) for number in rest.split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def job_script(config: Config, slurm: SlurmConfig, arguments: Sequence[str]) -> str:
    """`arguments` name the config."""
    _check_layout(config, slurm)
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(option)}" for option in _options(config, slurm)),
        "",
        "set -e",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *slurm.setup,
        "",
        *(f"# {line}" for line in _layout_in_words(config, slurm)),
        f"exec {shlex.join(python_command('inflight_rl', 'train', '--in-job', *arguments))}",
    ]
    return "\n".join(lines) + "\n"


def submit(folder: RunFolder, script: str) -> str:
    """Returns the job's id."""
    queued = ask_slurm("squeue", "--me", "--all", "--noheader", "--format=%i", f"--name={_job_name(folder)}").split()
    if queued:
        raise ConfigError(
            f"{folder.path} already has Slurm job {queued[0]}. "
            f"Wait for it, stop it with `scancel {queued[0]}`, or set another output_dir."
        )
    files.make_folder(folder.logs)  # Slurm fails a job in silence if it can't open the output file
    path = folder.save_launch_file(script, ".sh")
    try:
        return ask_slurm("sbatch", "--parsable", str(path), outside_job=True).strip().partition(";")[0]
    except RunError as error:
        raise ConfigError(f"{error}. Check [cluster.slurm]; the job's script is {path}.") from None


def output_file(folder: RunFolder) -> Path:
    return folder.logs / "slurm.log"


def _job_name(folder: RunFolder) -> str:
    """The same for every job of one run folder, and for no other's."""
    digest = hashlib.sha256(bytes(folder.path.resolve())).hexdigest()[:6]
    return f"rl-{re.sub(r'[^A-Za-z0-9_.-]', '_', folder.path.resolve().name)[:40]}-{digest}"


def _options(config: Config, slurm: SlurmConfig) -> Iterator[str]:
    folder = RunFolder(config.output_dir)
    output = str(output_file(folder))
    if "\\" in output or not output.isprintable():
        raise ConfigError(f"Slurm can't write to {output!r}. Choose an output_dir with no backslash or line break.")
    yield f"--job-name={_job_name(folder)}"
    yield f"--nodes={node_count(config, slurm)}"
    yield "--ntasks-per-node=1"
    if slurm.gpus_per_node:
        yield f"--gpus-per-node={slurm.gpus_per_node}"
    cpus = [f"--cpus-per-task={slurm.cpus_per_node}"] if slurm.cpus_per_node else ["--exclusive", "--mem=0"]
    yield from cpus
    for name in ("partition", "account", "time"):
        if value := getattr(slurm, name):
            yield f"--{name}={value}"
    yield "--requeue"
    yield f"--signal=B:USR1@{longest_stop_s(config, slurm) + _REQUEUE_MARGIN_S}"
    yield f"--output={output.replace('%', '%%')}"
    yield "--open-mode=append"
    yield from slurm.options
    if slurm.worker_nodes:  # a component of their own, which takes the name, the account and the time from the first
        yield from ("hetjob", f"--nodes={slurm.worker_nodes}", "--ntasks-per-node=1", *cpus)
        if partition := slurm.worker_partition or slurm.partition:
            yield f"--partition={partition}"


def _directive(option: str) -> str:
    """Quoted for sbatch, which reads these lines itself, by other rules than a shell's."""
    name, _, value = option.partition("=")
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    return name + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _layout_in_words(config: Config, slurm: SlurmConfig) -> Iterator[str]:
    if slurm.worker_nodes:
        yield f"A second component of {slurm.worker_nodes} nodes runs `rl worker`, which joins the orchestrator."
    if node_count(config, slurm) == 1:
        yield "This starts and supervises every part on the one node. After a requeue it resumes the run."
        return
    yield "This starts each part with srun, and supervises it. After a requeue it resumes the run."
    yield f"  trainer       ranks across the first {config.trainer.nodes} of the nodes"
    if slurm.inference_nodes:
        yield f"  inference     a server on port {config.inference.port} on each of the other {slurm.inference_nodes}"
    yield "  orchestrator  on the first node"


def _check_layout(config: Config, slurm: SlurmConfig) -> None:
    """Refuse now what would otherwise fail after hours in the queue."""
    if slurm.worker_nodes:
        _check_workers(config.orchestrator)
    if node_count(config, slurm) == 1:
        local_parts(config, [], [str(index) for index in range(slurm.gpus_per_node)])
        return
    if bool(slurm.inference_nodes) != config.starts_server:
        raise ConfigError(
            "a job on several nodes takes its servers from either cluster.slurm.inference_nodes or inference.urls. "
            "Set exactly one of them."
        )
    if config.trainer.rendezvous:
        raise ConfigError("trainer.rendezvous names a host, but Slurm chooses the hosts. Remove it.")
    if config.cluster.inference_gpus:
        raise ConfigError("cluster.inference_gpus divides one host, but this job gives parts whole nodes. Remove it.")
    vllm = config.inference.vllm
    needs = {
        "trainer.ranks": config.trainer.ranks,
        "inference.vllm.tensor_parallel_size times data_parallel_size": (
            vllm.tensor_parallel_size * (vllm.data_parallel_size or 1)
        ),
    }
    for key, count in needs.items():
        if 0 < slurm.gpus_per_node < count:
            raise ConfigError(f"{key} is {count}, but cluster.slurm.gpus_per_node is {slurm.gpus_per_node}. Lower it.")


def _check_workers(orchestrator: OrchestratorConfig) -> None:
    if not (orchestrator.listen or "").startswith("0.0.0.0:"):
        raise ConfigError('orchestrator.listen names a host, but Slurm chooses the hosts. Write it as "0.0.0.0:7000".')
    if orchestrator.tls:
        raise ConfigError(
            "cluster.slurm.worker_nodes join a node that Slurm chooses, whose name is in no certificate. "
            "Remove them, or orchestrator.tls."
        )
    if all(env.stays_local for env in orchestrator.env):
        raise ConfigError("no environment can run on cluster.slurm.worker_nodes. Remove them.")
