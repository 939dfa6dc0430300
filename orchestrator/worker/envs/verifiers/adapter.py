"""A verifiers environment, unchanged, behind our interface."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import verifiers as vf
from loguru import logger
from verifiers import EnvGroup, ToolParseError  # as attributes of `vf`, they are imported at every use

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.blocking import Awaited, is_async
from orchestrator.worker.envs.interface import DeadlineError, Environment, Episode, Example, Examples, Policy, Score
from orchestrator.worker.envs.verifiers import rubrics
from orchestrator.worker.envs.verifiers.client import MODEL, PolicyClient

_USED_SAMPLING_ARGS = {"n", "extra_body", "stop", "include_stop_str_in_output"}
_episode: ContextVar[Episode] = ContextVar("episode")
_policy: ContextVar[Policy] = ContextVar("policy")


class VerifiersEnvironment(Environment):
    def __init__(self, env: Any) -> None:
        if not isinstance(env, vf.Environment):
            raise ConfigError(f"load_environment returned a {type(env).__name__}, not a verifiers Environment.")
        self._env = env
        self.eval_metric = getattr(env, "eval_metric", None)
        for leaf in _leaves(env):
            self.reward_weights = {**self.reward_weights, **rubrics.describe(leaf.rubric).weights}
            leaf.init_state = _remembering(leaf.init_state)
            for hooks in (leaf._stop_conditions, leaf._cleanup_handlers):
                hooks[:] = map(_with_signature, hooks)
            if _has_tools(leaf):
                leaf.error_formatter = _counting(leaf.error_formatter)
            if ignored := {*leaf.sampling_args, *leaf.sampling_args["extra_body"]} - _USED_SAMPLING_ARGS:
                logger.warning("its own sampling_args ({}) are not used: the config decides", ", ".join(ignored))

    def examples(self, held_out: bool) -> Examples:
        # Not `get_eval_dataset`, which falls back to the training rows without a word.
        return (self._env.build_eval_dataset() if held_out else self._env.build_dataset()) or []

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        episode, leaf = Episode(messages=[]), self._leaf(example)
        client = PolicyClient(policy, getattr(leaf, "separate_reasoning", False))
        _episode.set(episode)
        _policy.set(policy)
        _thread_tools(leaf)
        try:
            state = episode.state = await self._env.rollout(dict(example), client, MODEL, dict(leaf.sampling_args))
            # An environment that stops at a malformed tool call has judged the policy; it has not failed.
            if isinstance(error := state.get("error"), ToolParseError):
                episode.tool_errors += 1
            elif error is not None:
                raise error
            if state.get("timed_out"):  # verifiers also ends up here on any `TimeoutError` of the environment's
                raise DeadlineError("it outlasted the environment's timeout_seconds, or raised a TimeoutError")
            episode.messages = await client.plain_messages([*state["prompt"], *(state["completion"] or [])])
        except BaseException:
            if episode.state is not None:
                await self._rubric(example).cleanup(episode.state)
            raise
        episode.truncated = bool(state.get("is_truncated"))
        return episode

    def needs_group(self, example: Example) -> bool:
        return rubrics.describe(self._rubric(example)).needs_group

    def weights_of(self, example: Example) -> Mapping[str, float]:
        return rubrics.describe(self._rubric(example)).weights

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        rubric, states = self._rubric(example), [episode.state for episode in episodes]
        info = rubrics.describe(rubric)
        try:
            with rubrics.raising_errors():
                if info.needs_group or not info.can_score_alone:
                    await rubric.score_group(states)
                else:
                    for state in states:
                        await rubric.score_rollout(state)
        except BaseException:
            _note_judges(episodes)
            for state in states:
                state.pop("judge_response", None)  # `JudgeRubric` would give the same unusable reply again
            raise
        _note_judges(episodes)
        return [Score(state["reward"], rubrics.components(state)) for state in states]

    async def release(self, episode: Episode) -> None:
        await self._rubric(episode.state).cleanup(episode.state)
        episode.state = None  # its lists of tokens take ten times what we keep until the group is whole

    async def close(self) -> None:
        for leaf in _leaves(self._env):
            await leaf._teardown()

    def _rubric(self, example: Example) -> Any:
        own = self._env.rubric
        return self._leaf(example).rubric if type(own).__name__ == "EnvGroupRubric" else own

    def _leaf(self, example: Example) -> Any:
        """The member of an `EnvGroup` that an example belongs to. The group's own rubric scores a lost route 0."""
        env = self._env
        if isinstance(env, EnvGroup):
            info = json.loads(example["info"]) if isinstance(example["info"], str) else example["info"]
            for name in [info["env_id"]] if isinstance(info["env_id"], str) else info["env_id"]:
                env = env.env_map[name] if isinstance(env, EnvGroup) else env
        return env


def _leaves(env: Any) -> Iterator[Any]:
    if isinstance(env, EnvGroup):
        for member in env.envs:
            yield from _leaves(member)
    else:
        yield env


def _has_tools(env: Any) -> bool:
    """Importing `ToolEnv` to ask would bring in the agents SDK, an eighth of a worker's start."""
    return any(base.__name__ == "ToolEnv" and base.__module__.startswith("verifiers.") for base in type(env).__mro__)


def _thread_tools(env: Any) -> None:
    """At each rollout, since an environment may add tools as it runs."""
    if _has_tools(env):
        for name, tool in env.tool_map.items():
            if not is_async(tool):
                env.tool_map[name] = update_wrapper(Awaited(tool), tool)


def _with_signature(hook: Callable[..., Any]) -> Callable[..., Any]:
    """verifiers asks for each hook's signature at every turn, and working that out costs more than the hook."""
    signed = update_wrapper(partial(hook), hook)
    vars(signed)["__signature__"] = inspect.signature(hook)
    return signed


def _remembering(init_state: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """A rollout that raises or is cancelled returns no state, and its rubric still has to clean up."""

    async def remembering(*args: Any, **kwargs: Any) -> Any:
        state = await init_state(*args, **kwargs)
        if episode := _episode.get(None):
            episode.state = state
            state["policy_step"], state["is_evaluation"] = _policy.get().step, _policy.get().evaluation
        return state

    return remembering


def _note_judges(episodes: Sequence[Episode]) -> None:
    for episode in episodes:
        replies = episode.state.get("judge_response") or {}
        episode.notes += map(str, replies.values() if isinstance(replies, dict) else [replies])


def _counting(format_error: Callable[[Exception], str]) -> Callable[[Exception], str]:
    """A `ToolEnv` passes each failed tool call through its formatter, and leaves no other trace of it."""

    def counting(error: Exception) -> str:
        _episode.get().tool_errors += 1
        return format_error(error)

    return counting
