"""The work of `rl eval`."""

import argparse
import json
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

import anyio
from loguru import logger

from contracts.config import Config
from contracts.config.orchestrator import EvalConfig
from contracts.config.preflight import check_model
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_rl.launch.servers import Servers, attending, given_endpoint, own_endpoint
from orchestrator.protocol import env_ids
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.driver import Driver
from orchestrator.scheduling.evaluation.evaluation import EvalRound
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.scheduling.policies import scheduling_policy
from orchestrator.scheduling.reporting.bars import showing_progress
from orchestrator.scheduling.reporting.progress import describe_evaluation, say
from orchestrator.scheduling.workers.pool import WorkerPool


def run(config: Config, arguments: argparse.Namespace) -> int:
    _with_evaluation(config)
    folder = RunFolder(config.output_dir)
    path = arguments.transcripts or folder.evals / f"eval_{time.strftime('%Y%m%d_%H%M%S')}.jsonl"
    if path.exists():
        raise ConfigError(f"{path} exists. Name a new file with --transcripts.")
    version, servers = _servers(config, folder, arguments)

    async def work() -> None:
        with showing_progress():
            async with servers as endpoint:
                evaluation = await evaluate(config, endpoint, version or 0, folder.logs / "eval")
        files.commit_file(path.absolute(), evaluation.transcript_lines())
        figures = evaluation.figures()
        for name, result in figures.items():
            if arguments.json:  # programs read these names, so nothing may rewrite them
                print(json.dumps({"env": name, "step": version, **result}))
                if result["left_out_share"]:  # a program may show the mean alone
                    logger.warning("{}", describe_evaluation(name, result))
            else:
                say(describe_evaluation(name, result))
        logger.info("the transcripts are in {}", path)
        if failed := [name for name, result in figures.items() if result["reward"] is None]:
            raise RunError(f'every example of "{failed[0]}" failed. The causes are in {path}.')

    run_interruptibly(work)
    return 0


async def evaluate(config: Config, endpoint: Servers, version: int, logs: Path) -> EvalRound:
    written, config = config, _with_evaluation(config)  # only the config as written says what training held out
    settings, envs = config.orchestrator.eval, config.orchestrator.evaluated_envs
    assert settings is not None
    pool = WorkerPool(
        written, [], envs, key=endpoint.key, lineage=None, logs=logs, registry=None, seeded=not endpoint.is_running
    )
    async with attending(config, endpoint, version, pool) as fleet, anyio.create_task_group() as background:
        scheduler = Scheduler(scheduling_policy(config.orchestrator), [], seed=config.seed, max_steps=None)
        driver = Driver(config, "", scheduler, pool, fleet, write=lambda *_: None)
        background.start_soon(driver.keep_time)
        evaluation = EvalRound(version, settings, {env.label: pool.loaded(env.label, True) for env in envs})
        driver.evaluate(evaluation)
        driver.handle(events.VersionServed(0))
        await evaluation.wait()
        background.cancel_scope.cancel()
    return evaluation


def _with_evaluation(config: Config) -> Config:
    orchestrator = config.orchestrator.model_copy(update={"eval": config.orchestrator.eval or EvalConfig()})
    if not orchestrator.evaluated_envs:
        raise ConfigError("there is nothing to evaluate on. Add an [[orchestrator.env]] table.")
    for env in orchestrator.evaluated_envs:
        if env.venv is None:
            env_ids.locate(env.id)
    return config.model_copy(update={"orchestrator": orchestrator})


def _servers(
    config: Config, folder: RunFolder, arguments: argparse.Namespace
) -> tuple[int | None, AbstractAsyncContextManager[Servers]]:
    """The version is None for an endpoint, since only its owner knows what it serves."""
    if arguments.url or (config.inference.urls and arguments.step is None):
        return None, nullcontext(given_endpoint(config, arguments.url, arguments.served_model))
    if arguments.served_model:
        raise ConfigError("--served-model names a model of an endpoint. Give that with --url.")
    version = folder.weights.newest() if arguments.step is None else arguments.step
    if version == 0:
        check_model(config.model)
        logger.info("evaluating the base model, {}", config.model.name)
        return 0, own_endpoint(config, None, adapter=False)
    if version not in folder.weights.versions():
        kept = ", ".join(map(str, [0, *folder.weights.versions()]))
        raise ConfigError(f"{folder.path} has no weights of step {version}. Choose from {kept}.")
    logger.info("evaluating {}", folder.weights.folder(version))
    return (
        version,
        own_endpoint(config, folder.weights.folder(version), folder.weights.manifest(version).adapter),
    )
