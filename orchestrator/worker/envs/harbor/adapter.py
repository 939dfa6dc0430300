"""Each rollout is one of Harbor's trials, with the agent pointed at the rollout's endpoint."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.agents.gateway import Gateway
from orchestrator.worker.envs.harbor import containers
from orchestrator.worker.envs.harbor.agent import OFFLINE, Agent
from orchestrator.worker.envs.harbor.leftovers import Leftovers
from orchestrator.worker.envs.harbor.tasks import read_tasks
from orchestrator.worker.envs.interface import (
    DeadlineError,
    Environment,
    Episode,
    Example,
    Examples,
    Policy,
    Score,
    met_limit,
)
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.envs.remote.arguments import HostPort, require
from orchestrator.worker.envs.remote.servers import FrameworkError

_OUTPUT_CHARACTERS = 4000
_STOP_AT_ONCE = "services: {main: {stop_grace_period: 0s}}"  # it only sleeps, and would ignore SIGTERM for 10 s
_INSTALL = {
    "docker": 'Install Docker with its compose plugin, or install Podman and set sandbox = "podman" in args.',
    "podman": "Install Podman, and podman-compose with pip.",
}


class HarborEnvironment(Environment):
    def __init__(
        self,
        path: str,
        agent: str | dict[str, Any],
        held_out_path: str | None = None,
        sandbox: str | dict[str, Any] = "docker",
        reward: str = "reward",
        listen: HostPort | None = None,
        keep_processes: bool = False,
    ) -> None:
        require("harbor", 'Give the environment venv = { install = ["harbor>=0.26,<0.27"], python = "3.12" }.')
        for name, value in OFFLINE.items():
            os.environ.setdefault(name, value)
        self._tasks = {False: read_tasks(path), True: read_tasks(held_out_path) if held_out_path else []}
        self._agent = Agent(agent)
        self._sandbox = _checked_sandbox(sandbox)
        self._engine = next((name for name in containers.ENGINES if name == self._sandbox.type), None)
        self._gateway = Gateway(listen or self._agent.default_listen())
        self._reward, self._keep_processes = reward, keep_processes
        self._resources = AsyncExitStack()
        self.reward_weights = {reward: 1.0}

    def examples(self, held_out: bool) -> Examples:
        return self._tasks[held_out]

    async def start(self) -> None:
        self._gateway.start()
        self._scratch = Path(tempfile.mkdtemp(prefix="inflight-harbor-"))
        await self._resources.enter_async_context(containers.janitor(self._engine, self._scratch))
        if self._engine:
            (overlay := self._scratch / "compose.yaml").write_text(_STOP_AT_ONCE)
            self._sandbox.extra_docker_compose.append(overlay)
        else:
            warn_once(
                "a sandbox that is not Docker's or Podman's outlives a worker that is killed, until its provider ends "
                "it. The processes that its agent leaves behind also run on during the tests."
            )

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        from harbor.models.trial.config import TaskConfig, TrialConfig
        from harbor.trial.trial import Trial

        name = containers.new_name()
        folder = tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True)
        with folder, self._gateway.endpoint(policy) as endpoint:
            config = TrialConfig(
                task=TaskConfig(path=example["path"]),
                trial_name=name,
                trials_dir=Path(folder.name),
                agent=self._agent.config(endpoint),
                environment=self._sandbox,
            )
            trial = await Trial.create(config)
            Leftovers(trial, end_processes=bool(self._engine) and not self._keep_processes)
            try:
                result = await trial.run()
            finally:
                await containers.remove(self._engine, name)  # Harbor only warns if it could not
            rewards = _rewards(result, policy, trial.paths.test_stdout_path)
        ran_out = any(error.exception_type == "AgentTimeoutError" for error in _errors(result))
        return Episode(policy.transcript, rewards, truncated=ran_out)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        for episode in episodes:
            if self._reward not in episode.state:
                raise FrameworkError(
                    f"the tests gave {list(episode.state)}. Name the one to train on as reward in args"
                )
        return [Score(episode.state[self._reward], episode.state) for episode in episodes]

    async def close(self) -> None:
        await self._resources.aclose()


def _checked_sandbox(given: str | dict[str, Any]) -> Any:
    from harbor.environments.factory import EnvironmentFactory
    from harbor.models.trial.config import EnvironmentConfig

    try:
        config = EnvironmentConfig.model_validate({"type": given} if isinstance(given, str) else given, extra="forbid")
    except ValueError as error:
        raise ConfigError(f"args.sandbox is not valid: {' '.join(str(error).split())}") from None
    try:
        EnvironmentFactory.run_preflight(config.type, config.import_path, config.kwargs)
    except (SystemExit, ValueError, ImportError) as error:
        raise ConfigError(f"its sandbox can't start. {error} {_INSTALL.get(config.type, '')}".strip()) from None
    return config


def _errors(result: Any) -> list[Any]:
    return [each.exception_info for each in (result, *(result.step_results or ())) if each.exception_info]


def _rewards(result: Any, policy: Policy, test_output: Path) -> dict[str, float]:
    """What the agent itself did wrong is graded by the tests. Any other error is a failure, whatever they gave."""
    from harbor.models.trial.error_policy import ERROR_POLICIES

    errors = _errors(result)
    rewards: dict[str, float] = (result.verifier_result and result.verifier_result.rewards) or {}

    def is_graded(error: Any) -> bool:
        known = ERROR_POLICIES.get(error.exception_type)
        return bool(policy.players and (met_limit(policy) or (known and known.has_valid_reward)))

    if rewards and all(map(is_graded, errors)):
        return rewards
    is_late = any(error.exception_type == "VerifierTimeoutError" for error in errors)
    causes = [f"{error.exception_type}: {error.exception_message}" for error in errors]
    failure = (DeadlineError if is_late else FrameworkError)("; ".join([*["no reward"] * (not rewards), *causes]))
    for error in errors:
        failure.add_note(error.exception_traceback)
    if test_output.is_file() and not test_output.is_symlink():
        with test_output.open("rb") as file:
            file.seek(max(test_output.stat().st_size - _OUTPUT_CHARACTERS, 0))
            failure.add_note(f"The tests printed:\n{file.read().decode(errors='replace')}")
    raise failure
