"""Loads every environment, runs a group of each, and shows what came of it."""

import shutil
import tempfile
from pathlib import Path

import anyio

from contracts.config import Config
from inflight_common.errors import RunError
from inflight_common.secrets import redact_transcript
from inflight_rl.check.display import describe
from inflight_rl.check.mistakes import likely_mistakes
from inflight_rl.check.trial import Trial, TrialRunner
from inflight_rl.serving.routing import routing
from inflight_rl.serving.servers import ChosenServers, choose_servers
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.scheduling.preflight import check_environments
from orchestrator.scheduling.reporting.progress import say
from orchestrator.scheduling.workers.pool import WorkerPool


def check(config: Config, urls: list[str], served_model: str | None, groups: int, full: bool) -> None:
    check_environments(config, needs_one=True)
    serving = choose_servers(config, None if urls or config.inference.urls else 0, urls, served_model)
    logs = Path(tempfile.mkdtemp(prefix="rl-check-"))  # not in the run folder, which a check leaves alone
    trials: list[Trial] = []

    async def work() -> None:
        async with serving as servers:
            trials.extend(await _try_out(config, servers, groups, logs))

    run_interruptibly(work)
    for trial in trials:
        say("\n".join(describe(trial, full)) + "\n", redact_transcript)
    mistakes = [f"warning: {trial.env.label}: {mistake}" for trial in trials for mistake in likely_mistakes(trial)]
    for line in mistakes:
        say(line)
    if failed := [trial.env.label for trial in trials if trial.failures]:
        raise RunError(f"{', '.join(failed)} failed. The causes are above, and the workers' output is in {logs}.")
    shutil.rmtree(logs)
    say(f"Every environment ran. Likely mistakes: {len(mistakes) or 'none'}.")


async def _try_out(config: Config, servers: ChosenServers, groups: int, logs: Path) -> list[Trial]:
    trained, evaluated = config.orchestrator.env, config.orchestrator.evaluated_envs
    pool = WorkerPool(config, trained, evaluated, key=servers.key, lineage=None, logs=logs, registry=None)
    async with routing(config, servers, 0, pool):
        runner = TrialRunner(config, pool)
        envs = [*trained, *(env for env in evaluated if env not in trained)]
        trials = [Trial(env, env in trained, pool.loaded(env.label, env not in trained)) for env in envs]
        async with anyio.create_task_group() as running:
            for trial in trials:
                running.start_soon(runner.run, trial, groups)
    return trials
