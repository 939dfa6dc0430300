"""The environments' part of the checks that run before anything heavy starts."""

from contracts.config import Config
from contracts.errors import ConfigError
from contracts.secrets import resolve
from orchestrator.advantages import advantage_function
from orchestrator.envs import discovery
from orchestrator.scheduling.policies import load_policy


def check_environments(config: Config) -> None:
    orchestrator = config.orchestrator
    if not orchestrator.env:
        known = ", ".join(sorted(discovery.installed()))
        raise ConfigError(f"there is nothing to train on. Add an [[orchestrator.env]] table with an id: {known}.")
    for env in [*orchestrator.env, *orchestrator.evaluated_envs]:
        if env.venv is None:  # otherwise only its worker can look
            discovery.locate(env.id)
        resolve(env.args, f"{env.label}'s args")
    advantage_function(config)
    load_policy(orchestrator)
