"""`rl check CONFIG`: load every environment, run a group of each, and show what came of it."""

import argparse
import shutil
import tempfile
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

import anyio

from contracts.config import Config, parse_config_arguments
from contracts.config.section import server_url
from contracts.errors import ConfigError, RunError
from contracts.preflight import check_model
from orchestrator.commands.check.display import describe
from orchestrator.commands.check.mistakes import likely_mistakes
from orchestrator.commands.check.trial import Trial, Trials
from orchestrator.commands.endpoint import Endpoint, attending, given_endpoint, own_endpoint
from orchestrator.loop import run_interruptibly
from orchestrator.preflight import check_environments
from orchestrator.reporting.progress import say
from orchestrator.workers.pool import Pool


def main(argv: list[str]) -> int:
    about = "Run a group of each environment as training would, and show transcripts, rewards and likely mistakes."
    parser = argparse.ArgumentParser(prog="rl check", description=about)
    parser.add_argument("--groups", type=int, default=1, metavar="N", help="how many examples of each environment")
    parser.add_argument("--full", action="store_true", help="show every rollout whole, not the best and worst clipped")
    parser.add_argument("--url", type=server_url, action="append", default=[], help="a running server, as it is")
    parser.add_argument("--served-model", metavar="NAME", help="the model to ask that server for")
    config, arguments = parse_config_arguments(parser, argv)
    if arguments.groups < 1:
        raise ConfigError("--groups must be at least 1.")
    check_environments(config)
    servers = _servers(config, arguments.url, arguments.served_model)
    logs = Path(tempfile.mkdtemp(prefix="rl-check-"))  # not in the run folder, which a check leaves alone
    trials: list[Trial] = []

    async def work() -> None:
        async with servers as endpoint:
            trials.extend(await _try_out(config, endpoint, arguments.groups, logs))

    run_interruptibly(work)
    for trial in trials:
        say("\n".join(describe(trial, arguments.full)) + "\n")
    mistakes = [f"warning: {trial.env.label}: {mistake}" for trial in trials for mistake in likely_mistakes(trial)]
    for line in mistakes:
        say(line)
    if failed := [trial.env.label for trial in trials if trial.failures]:
        raise RunError(f"{', '.join(failed)} failed. The causes are above, and the workers' output is in {logs}.")
    shutil.rmtree(logs)
    say(f"Every environment ran. Likely mistakes: {len(mistakes) or 'none'}.")
    return 0


def _servers(config: Config, urls: list[str], model: str | None) -> AbstractAsyncContextManager[Endpoint]:
    if not (urls or config.inference.urls):
        if model:
            raise ConfigError("--served-model names a model of a running server. Give that with --url.")
        check_model(config.model)
        return own_endpoint(config, None, adapter=False)
    return nullcontext(given_endpoint(config, urls, model))


async def _try_out(config: Config, endpoint: Endpoint, groups: int, logs: Path) -> list[Trial]:
    trained, evaluated = config.orchestrator.env, config.orchestrator.evaluated_envs
    pool = Pool(config, trained, evaluated, key=endpoint.key, lineage=None, logs=logs, registry=None)
    async with attending(config, endpoint, 0, pool):
        runner = Trials(config, pool)
        envs = [*trained, *(env for env in evaluated if env not in trained)]
        trials = [Trial(env, env in trained, pool.loaded(env.label, env not in trained)) for env in envs]
        async with anyio.create_task_group() as running:
            for trial in trials:
                running.start_soon(runner.run, trial, groups)
    return trials
