"""`rl train CONFIG [--key value ...]`."""

import argparse

from loguru import logger

from contracts.config import Config, parse_config_arguments
from contracts.errors import ConfigError, ExitCode
from contracts.preflight import check_model, check_port
from contracts.process import log_to_file
from contracts.store.folder import RunFolder
from inflight_rl.launch.progress import is_finished
from inflight_rl.launch.snapshot import ConfigSnapshot
from inflight_rl.supervisor.child import Part
from inflight_rl.supervisor.supervisor import Supervisor


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="rl train", description="Start and supervise a run. Run again, it resumes.")
    config, _ = parse_config_arguments(parser, argv)
    _check_inputs(config)
    folder = RunFolder.claim(config)
    with folder.processes.hold("supervisor"):
        if is_finished(config, folder):
            step = folder.weights.newest()
            print(f"This run finished at step {step}. The model is in {folder.weights.folder(step)}")
            return ExitCode.FINISHED
        _refuse_living_parts(config, folder)
        if not config.inference.urls:
            check_port(config.inference.host, config.inference.port)
        log_to_file(folder.logs / "supervisor.log")
        snapshot = ConfigSnapshot(folder, config)
        snapshot.save()
        roles = ["trainer", "orchestrator"] if config.inference.urls else ["inference", "trainer", "orchestrator"]
        logger.info("starting in {}", folder.path)
        return Supervisor(config, folder).run([Part(role, snapshot.arguments) for role in roles])


def _check_inputs(config: Config) -> None:
    from orchestrator.preflight import check_environments

    check_environments(config)
    check_model(config.model)


def _refuse_living_parts(config: Config, folder: RunFolder) -> None:
    welcome = {"supervisor", "inference"} if config.inference.urls else {"supervisor"}
    for process in folder.processes.alive():
        if process.role not in welcome:
            raise ConfigError(
                f"{folder.path} is in use by a running {process.role} (pid {process.pid} on {process.host}). "
                "Stop it, or set another output_dir."
            )
