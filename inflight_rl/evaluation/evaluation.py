"""Evaluates published weights, or any OpenAI-compatible endpoint."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anyio
from loguru import logger

from contracts.config import Config
from contracts.config.orchestrator import EvalConfig
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_common.text import counted
from inflight_rl.evaluation.demonstrating import Demonstrating
from inflight_rl.evaluation.result import Evaluation
from inflight_rl.serving.routing import routing
from inflight_rl.serving.servers import ChosenServers, choose_servers
from orchestrator.protocol import env_ids
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.driver import Driver
from orchestrator.scheduling.evaluation.round import EvalRound
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.scheduling.policies import scheduling_policy
from orchestrator.scheduling.reporting.bars import showing_progress
from orchestrator.scheduling.reporting.progress import describe_evaluation
from orchestrator.scheduling.workers.pool import WorkerPool


def warn_of_left_out(env: str, step: int | None, figures: dict[str, Any]) -> None:
    """For figures that go to a program, which may show the mean alone."""
    if figures["left_out_share"]:
        logger.warning("{}", describe_evaluation(env, figures))


def evaluate(
    config: Config,
    step: int | None,
    transcripts: Path | None,
    urls: Sequence[str] = (),
    served_model: str | None = None,
    show: Callable[[str, int | None, dict[str, Any]], None] = warn_of_left_out,
    demonstrating: Demonstrating | None = None,
) -> Evaluation:
    """`show` gets each environment's figures, even if one of them failed altogether, which then raises."""
    folder = RunFolder(config.output_dir)
    path = transcripts or folder.evals / f"eval_{time.strftime('%Y%m%d_%H%M%S')}.jsonl"
    if demonstrating:
        config = demonstrating.configured(config, path)
    _with_evaluation(config)
    if path.exists():
        raise ConfigError(f"{path} exists. Name a new file with --transcripts.")
    if step is None and not (urls or config.inference.urls):
        step = folder.weights.newest()
    serving = choose_servers(config, step, urls, served_model)
    if step is not None:
        logger.info("evaluating {}", folder.weights.folder(step) if step else f"the base model, {config.model.name}")
    rounds: list[EvalRound] = []

    async def work() -> None:
        with showing_progress():
            async with serving as servers:
                evaluation = await _run_round(config, servers, step or 0, folder.logs / "eval", bool(demonstrating))
        files.commit_file(path.absolute(), evaluation.transcript_lines())
        rounds.append(evaluation)

    run_interruptibly(work)
    figures = rounds[0].figures()
    for name, each in figures.items():
        show(name, step, each)
    logger.info("the transcripts are in {}", path)
    failed = [name for name, each in figures.items() if each["reward"] is None]
    # One environment's failure must not cost what the others gave.
    written = demonstrating.write(rounds[0]) if demonstrating and len(failed) < len(figures) else None
    if failed:
        raise RunError(f'every example of "{failed[0]}" failed. The causes are in {path}.')
    return Evaluation(step, figures, path, written)


async def _run_round(config: Config, servers: ChosenServers, version: int, logs: Path, on_training: bool) -> EvalRound:
    written, config = config, _with_evaluation(config)  # only the config as written says what training held out
    settings, envs = config.orchestrator.eval, config.orchestrator.evaluated_envs
    assert settings is not None
    pool = WorkerPool(
        written,
        [],
        envs,
        key=servers.key,
        lineage=None,
        logs=logs,
        registry=None,
        seeded=not servers.is_running,
        eval_on_training=on_training,
    )
    async with routing(config, servers, version, pool) as fleet, anyio.create_task_group() as background:
        scheduler = Scheduler(scheduling_policy(config.orchestrator), [], seed=config.seed, max_steps=None)
        driver = Driver(config, "", scheduler, pool, fleet, write=lambda *_: None)
        background.start_soon(driver.run_timers)
        evaluation = EvalRound(version, settings, {env.label: pool.loaded(env.label, True) for env in envs})
        if on_training:
            examples = counted(sum(loaded.eval_examples for loaded in evaluation.envs.values()), "training example")
            logger.info("running {}, since training on held-out ones would spoil later evaluations", examples)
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
