"""A verifiers environment, unchanged, behind our interface."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import verifiers as vf
from loguru import logger

from contracts.errors import ConfigError
from orchestrator.envs.blocking import Awaited
from orchestrator.envs.interface import Environment, Episode, Example, Examples, Policy, Score
from orchestrator.envs.verifiers import rubrics
from orchestrator.envs.verifiers.client import PolicyClient

_MODEL = "policy"
_episode: ContextVar[Episode] = ContextVar("episode")


class VerifiersEnvironment(Environment):
    def __init__(self, env: Any) -> None:
        if not isinstance(env, vf.Environment):
            raise ConfigError(f"load_environment returned a {type(env).__name__}, not a verifiers Environment.")
        self._env = env
        self.reward_weights = {name: weight for name, weight in rubrics.weights(env.rubric).items() if weight}
        self.eval_metric = getattr(env, "eval_metric", None)
        for leaf in _leaves(env):
            if isinstance(leaf, vf.ToolEnv):
                leaf.error_formatter = _counting(leaf.error_formatter)
                leaf.tool_map.update({name: Awaited(tool) for name, tool in leaf.tool_map.items()})
            if ignored := {*leaf.sampling_args, *leaf.sampling_args["extra_body"]} - {"n", "extra_body", "stop"}:
                logger.warning("its own sampling_args ({}) are not used: the config decides", ", ".join(ignored))

    def examples(self, held_out: bool) -> Examples:
        # Not `get_eval_dataset`, which falls back to the training rows without a word.
        return (self._env.build_eval_dataset() if held_out else self._env.build_dataset()) or []

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        client, episode = PolicyClient(policy, _MODEL), Episode(messages=[])
        _episode.set(episode)
        sampling_args = dict(self._leaf(example).sampling_args)
        state = episode.state = await self._env.rollout(dict(example), client, _MODEL, sampling_args)
        # An environment that stops at a malformed tool call has judged the policy; it has not failed.
        if isinstance(error := state.get("error"), vf.ToolParseError):
            episode.tool_errors += 1
        elif error is not None:
            await self.release(episode)
            raise error
        episode.messages = await client.plain_messages([*state["prompt"], *(state["completion"] or [])])
        episode.truncated = bool(state.get("is_truncated"))
        return episode

    def needs_group(self, example: Example) -> bool:
        return rubrics.needs_group(self._leaf(example).rubric)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        rubric, states = self._leaf(example).rubric, [episode.state for episode in episodes]
        rubrics.watch(rubric)
        with rubrics.raising_errors():
            if self.needs_group(example) or not rubrics.can_score_alone(rubric):
                await rubric.score_group(states)
            else:
                for state in states:
                    await rubric.score_rollout(state)
        return [Score(state["reward"], dict(state["metrics"] or {})) for state in states]

    async def release(self, episode: Episode) -> None:
        await self._leaf(episode.state).rubric.cleanup(episode.state)

    async def close(self) -> None:
        for leaf in _leaves(self._env):
            await leaf._teardown()

    def _leaf(self, example: Example) -> Any:
        """The member of an `EnvGroup` that an example belongs to. The group's own rubric scores a lost route 0."""
        env = self._env
        if isinstance(env, vf.EnvGroup):
            info = json.loads(example["info"]) if isinstance(example["info"], str) else example["info"]
            for name in [info["env_id"]] if isinstance(info["env_id"], str) else info["env_id"]:
                env = env.env_map[name] if isinstance(env, vf.EnvGroup) else env
        return env


def _leaves(env: Any) -> Iterator[Any]:
    if isinstance(env, vf.EnvGroup):
        for member in env.envs:
            yield from _leaves(member)
    else:
        yield env


def _counting(format_error: Callable[[Exception], str]) -> Callable[[Exception], str]:
    """A `ToolEnv` passes each failed tool call through its formatter, and leaves no other trace of it."""

    def counting(error: Exception) -> str:
        _episode.get().tool_errors += 1
        return format_error(error)

    return counting
