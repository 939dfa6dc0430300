"""The environments' part of the checks that run before anything heavy starts."""

from loguru import logger

from contracts.config import Config
from contracts.config.algorithm import ADVANTAGES
from inflight_common.errors import ConfigError
from inflight_common.secrets import resolve
from orchestrator.protocol import env_ids
from orchestrator.scheduling.advantages import advantage_function
from orchestrator.scheduling.core.curriculum.rules import rule_for
from orchestrator.scheduling.policies import scheduling_policy

_HIGHEST_SANE_LR = 1e-3


def check_environments(config: Config, *, needs_one: bool = False) -> None:
    orchestrator = config.orchestrator
    if needs_one and config.sft and not orchestrator.env:
        raise ConfigError(
            "this command is for environments, and the config has only [sft]. Add an [[orchestrator.env]] table, "
            "or run `rl sft`, which checks the demonstrations as it starts."
        )
    if config.sft and orchestrator.env and config.sft_steps == config.max_steps:
        raise ConfigError(
            "[sft] leaves no step for the environments. Set sft.steps to the length of the warm-up, and max_steps, "
            "which counts both phases, above it. `rl sft` runs the warm-up alone."
        )
    if config.sft and not orchestrator.env and orchestrator.eval:
        raise ConfigError("[orchestrator.eval] needs a server, and [sft] alone starts none. Remove it; use `rl eval`.")
    if not (orchestrator.env or config.sft):
        known = ", ".join(sorted(env_ids.installed()))
        raise ConfigError(f"there is nothing to train on. Add an [[orchestrator.env]] table with an id: {known}.")
    for env in [*orchestrator.env, *orchestrator.evaluated_envs]:
        if env.venv is None:  # otherwise only its worker can look
            env_ids.locate(env.id)
        resolve(env.args, f"{env.label}'s args")
    advantage_function(config)
    scheduling_policy(orchestrator)
    for key in ("mix", "difficulty"):
        rule_for(orchestrator.curriculum, key)


def warn_of_likely_mistakes(config: Config) -> None:
    """Settings that run, and are seldom what was meant."""
    orchestrator, context = config.orchestrator, config.model.max_seq_len
    for env in orchestrator.env:
        if orchestrator.group_size(env) == 1 and not env.teacher and config.trainer.algorithm.advantage in ADVANTAGES:
            logger.warning(
                "{}: a group of one has no advantage, and teaches nothing. Set rollouts_per_example to 8.", env.label
            )
        if env.teacher and orchestrator.filters(env):
            logger.warning("{}: every group learns from the teacher, so dynamic_sampling replaces none.", env.label)
        if (tokens := orchestrator.sampling_of(env).max_tokens or 0) > context:
            logger.warning(
                "{}: no reply can reach max_tokens = {}, since prompt and reply share {} tokens. "
                "Raise model.max_seq_len.",
                *(env.label, tokens, context),
            )
    if config.trainer.lr > _HIGHEST_SANE_LR and not config.model.random:
        logger.warning("trainer.lr = {:g} will wreck a pretrained model. Try 1e-6 to 1e-5.", config.trainer.lr)
