"""Starts or resumes a run, here or as a Slurm job."""

import math
import shlex
from collections.abc import Sequence

from loguru import logger

from contracts.config import Config, load_config
from contracts.config.model import check_model
from contracts.store.folder import RunFolder
from contracts.store.processes import Listing
from inference.choice import choose_backend
from inflight_common.errors import ConfigError, ExitCode
from inflight_common.host.gpus import visible_gpus
from inflight_common.host.network import check_port
from inflight_common.runtime.logs import log_to_file
from inflight_rl.data.completion import is_finished
from inflight_rl.launch.download import download_model
from inflight_rl.launch.local import local_parts
from inflight_rl.slurm import allocation, job
from inflight_rl.supervisor.part import Part
from inflight_rl.supervisor.supervisor import Supervisor
from inflight_rl.view.terminal import live_view
from orchestrator.scheduling.preflight import check_environments
from orchestrator.scheduling.reporting.progress import ProgressPrinter
from orchestrator.scheduling.reporting.trackers.running import check_trackers


def train(config: Config, in_job: bool = False) -> None:
    """Returns once the run is finished, or its job is submitted. Raises `KeyboardInterrupt` if it was stopped."""
    if in_job:
        allocation.check_in_job(config)
    _check_start(config)
    folder = RunFolder.claim(config)
    if in_job:
        allocation.wait_for_earlier_attempt(folder)
    with folder.processes.hold("supervisor") as listing:
        step = folder.weights.newest()
        # Where the data ended the run, only its environments can tell whether there is more by now.
        if is_finished(config, folder) and (
            step >= (config.max_steps or math.inf) or not _has_data_left(config, folder)
        ):
            ProgressPrinter(folder, config).show_problems()
            print(f"This run finished at step {step}. The model is {folder.weights.whereabouts(step)}")
            return
        roles = {"orchestrator", "trainer", *(["inference"] if config.starts_server else [])}
        folder.processes.wait_until_gone(lambda process: process.role in roles)
        # The parts read this copy, so they agree even if the user's file is edited.
        arguments = [str(folder.save_launch_file(config.as_json(), ".json"))]
        if in_job or not config.cluster.slurm:
            _supervise(config, folder, listing, arguments)
            return
    # With the folder let go, since the job may start at once.
    job_id = job.submit(folder, job.job_script(config, config.cluster.slurm, arguments))
    print(f"Submitted Slurm job {job_id}. Its output goes to {job.output_file(folder)}")
    print(f"Follow it with: rl status {shlex.quote(str(folder.path))} --watch")


def warm_up(config: Config) -> None:
    """The steps on demonstrations alone. Given the whole config, `train` goes on from them."""
    if not config.sft:
        raise ConfigError('there are no demonstrations. Add [sft], with path = "demonstrations.jsonl".')
    if (folder := RunFolder.check(config)) and folder.has_begun_rl():
        print(f"This run finished its warm-up at step {config.sft_steps}, and has begun RL. `rl train` resumes it.")
        return
    values = config.as_written()
    values.get("keep", {}).pop("best_weights", None)
    values.get("cluster", {}).pop("inference_gpus", None)
    for key in ("inference_nodes", "worker_nodes", "worker_partition"):
        (values.get("cluster", {}).get("slurm") or {}).pop(key, None)
    for key in ("env", "eval"):
        values.get("orchestrator", {}).pop(key, None)
    train(load_config({**values, "max_steps": config.sft_steps}))


def dry_run(config: Config, arguments: Sequence[str]) -> str:
    """The parts' commands or the job's script, in which `arguments` name the config. It also checks a resume."""
    if resumed := RunFolder.check(config):
        _check_start(config)
        if config.orchestrator.env:
            _has_data_left(config, resumed, dry_run=True)
    if config.cluster.slurm:
        return job.job_script(config, config.cluster.slurm, arguments)
    lines = []
    for part in _parts_here(config, arguments):
        variables = [f"{name}={shlex.quote(value)}" for name, value in part.variables.items()]
        lines.append(" ".join([*variables, shlex.join(part.command)]) + "\n")
    return "".join(lines)


def _check_start(config: Config) -> None:
    check_environments(config)
    check_trackers(config)
    check_model(config.model)


def _has_data_left(config: Config, folder: RunFolder, dry_run: bool = False) -> bool:
    from orchestrator.scheduling.resuming import has_data_left

    return has_data_left(config, folder, dry_run=dry_run)


def _supervise(config: Config, folder: RunFolder, listing: Listing, arguments: Sequence[str]) -> None:
    slurm = config.cluster.slurm
    if slurm and job.node_count(config, slurm) > 1:
        parts = allocation.node_parts(config, slurm, arguments, allocation.allocated_nodes())
    else:
        parts = _parts_here(config, arguments)
        if config.starts_server:
            check_port(config.inference.host, config.inference.port)
    if slurm and slurm.worker_nodes:
        parts += allocation.worker_parts(config, folder.key(config))
    log_to_file(folder.logs / "supervisor.log", config.log.json_lines)
    logger.info("starting {}, in {}", ", ".join(map(_placed, parts)), folder.path)
    with live_view(config, folder):
        download_model(config.model.name)
        supervisor = Supervisor(config, folder, listing)
        code = allocation.supervise_job(supervisor, folder, parts) if slurm else supervisor.run(parts)
    if code == ExitCode.INTERRUPTED:
        ProgressPrinter(folder, config).show_problems()
        raise KeyboardInterrupt
    from orchestrator.scheduling.pruning import prune_batches

    prune_batches(folder, config.keep)  # the last checkpoint may have come after the orchestrator left
    ProgressPrinter(folder, config).show_summary(folder.weights.newest())


def _parts_here(config: Config, arguments: Sequence[str]) -> list[Part]:
    embedded = config.starts_server and choose_backend(config).vllm is None
    return local_parts(config, arguments, visible_gpus(), embedded)


def _placed(part: Part) -> str:
    gpus = part.variables.get("CUDA_VISIBLE_DEVICES")
    return f"{part.name} on GPU {gpus}" if gpus else part.name
