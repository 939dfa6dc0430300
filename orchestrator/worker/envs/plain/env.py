"""An environment in a few lines: examples, a rollout function and reward functions."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from contracts.records import Message, unpack_ids
from inflight_common.errors import ConfigError, leaf_errors
from orchestrator.worker.envs.blocking import off_the_loop
from orchestrator.worker.envs.interface import (
    Environment,
    Episode,
    Example,
    Examples,
    LimitError,
    Policy,
    Reply,
    RoleScores,
    RunFacts,
    Score,
    met_limit,
)
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.envs.plain import trl
from orchestrator.worker.envs.plain.handle import Handle, as_messages
from orchestrator.worker.envs.plain.rewards import Fields, Function, RewardInputs, Rewards
from orchestrator.worker.envs.thinking import split_thinking


class Env(Environment):
    """Every function may be sync or async.

    examples, held_out: rows with a `prompt`, which is a text or messages, and any other columns.
    rollout: `rollout(example, policy)`, which may return a dict of fields for the rewards. Without one, the model
        replies once to the prompt.
    rollout_func: TRL's `rollout_func(prompts, trainer)`, in place of `rollout`.
    rewards: a function, a list of them, or a dict of them by name.
    weights: a list, or a dict by name. By default, 1 each. A weight of 0 makes a metric.
    eval_metric: the reward that evaluations report, if their sum means nothing outside its group.
    """

    def __init__(
        self,
        examples: Iterable[Any] = (),
        *,
        held_out: Iterable[Any] = (),
        rollout: Function | None = None,
        rollout_func: Function | None = None,
        rewards: Function | Sequence[Function] | Mapping[str, Function] = (),
        weights: Sequence[float] | Mapping[str, float] | None = None,
        eval_metric: str | None = None,
    ) -> None:
        if rollout and rollout_func:
            raise ConfigError("Env has both a rollout and a rollout_func. Give one of them.")
        self._rows = {False: _Rows(examples, "examples", not rollout), True: _Rows(held_out, "held_out", not rollout)}
        self._rollout = rollout or _reply_once
        self._rollout_func = trl.RolloutFunc(rollout_func) if rollout_func else None
        self._rewards = Rewards(rewards, weights)
        self._max_steps: int | None = None
        self.reward_weights, self.eval_metric = self._rewards.weights, eval_metric
        self.needs_token_ids = bool(rollout_func) or self._rewards.need_ids

    def configure(self, run: RunFacts) -> None:
        if run.scored and not self.reward_weights:
            raise ConfigError("Env has no reward with a weight. Give it rewards, or distil with score = false.")
        self._max_steps = run.max_steps
        if self._rollout_func:
            self._rollout_func.configure(run)

    def examples(self, held_out: bool) -> Examples:
        return self._rows[held_out]

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        own, handle, episode = copy.deepcopy(dict(example)), Handle(policy), Episode(messages=[])
        result = None
        try:
            if self._rollout_func:
                result = await self._rollout_func.play(own["prompt"], policy, handle, episode)
            else:
                own |= {"prompt": as_messages(own["prompt"])} if "prompt" in own else {}
                result = await off_the_loop(self._rollout, own, handle)
        except Exception as error:
            # An agent's client makes what it likes of a limit, and of a reply that reached max_tokens.
            agent_met_limit = handle.shared and met_limit(policy)
            if not (agent_met_limit or (policy.cut_short and _follows_from_limit(error))):
                raise
            if not policy.cut_short:
                warn_once(
                    f"the agent raised {type(leaf_errors(error)[0]).__name__} after a reply was cut off. "
                    "Such rollouts end as truncated, and are scored. If many do, raise sampling.max_tokens."
                )
            episode.truncated = True
        finally:
            handle.close()
        returned = dict(result) if isinstance(result, Mapping) else {}
        episode.messages = returned.get("messages") or policy.transcript
        episode.tool_errors = int(returned.get("tool_errors", 0))
        own |= {"prompt": as_messages(example["prompt"])} if "prompt" in example else {}  # its list may have grown
        said = [message for message in episode.messages if message.get("role") == "assistant"]
        if any(policy.players) and policy.last_reply and not returned.get("messages"):  # a transcript goes by role
            said = [policy.last_reply.message]
        reply = result if isinstance(result, str) else (said[-1].get("content") or "") if said else ""
        ours = {"reply": reply, "messages": episode.messages, "example": own, "result": result, "notes": episode.notes}
        trl_fields = own | _trl_completion(example.get("prompt"), episode.messages, reply, policy) | returned
        inputs = RewardInputs(
            own | ours | returned,
            trl_fields if self._rewards.need_group else {},
            _parts(reply, policy.last_reply),
            cut_short=policy.cut_short or episode.truncated,
            players=list(policy.players),
        )
        episode.state = inputs, policy.version
        return episode

    def needs_group(self, example: Example) -> bool:
        return self._rewards.need_group

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score | RoleScores]:
        inputs, versions = zip(*(episode.state for episode in episodes), strict=True)
        return await self._rewards.score(inputs, trl.TrainerState(versions[0], self._max_steps))


class _Rows:
    """Not copied into a list: a data set may be far larger than memory."""

    def __init__(self, rows: Any, name: str, need_prompt: bool) -> None:
        if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
            raise ConfigError(f"{name} is a {type(rows).__name__}. Give a list of rows, or one split of a data set.")
        if hasattr(rows, "iloc") and hasattr(rows, "to_dict"):  # pandas, whose index picks a column
            rows = _with_lists(rows.to_dict("records"))
        self.source = rows if hasattr(rows, "__len__") and hasattr(rows, "__getitem__") else list(rows)
        if len(self) and not isinstance(self[0], Mapping):
            raise ConfigError(f"a row of {name} is a {type(self[0]).__name__}. Make each a dict, or a text.")
        if len(self) and need_prompt and "prompt" not in self[0]:
            raise ConfigError(f"the rows of {name} have no prompt, only {', '.join(self[0])}. Add that column.")

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, position: int) -> Any:
        row = self.source[position]
        return {"prompt": row} if isinstance(row, str) else row


def _with_lists(value: Any) -> Any:
    """pandas holds a list of messages or texts as an array of objects. An array of numbers stays one."""
    if isinstance(value, dict):
        return {name: _with_lists(inner) for name, inner in value.items()}
    if isinstance(value, list) or (hasattr(value, "ndim") and value.ndim and getattr(value, "dtype", None) == "object"):
        return [_with_lists(inner) for inner in value]
    return value


def _follows_from_limit(error: BaseException) -> bool:
    return all(isinstance(leaf, LimitError) or isinstance(leaf.__cause__, LimitError) for leaf in leaf_errors(error))


async def _reply_once(example: Example, policy: Handle) -> None:
    await policy.chat(example["prompt"])


def _parts(text: str, last: Reply | None) -> Fields:
    """Of the text that rewards get, which need not be the last reply's."""
    parts = last if last and last.text == text else split_thinking(text)
    return {"content": parts.content, "reasoning": parts.reasoning or "", "finish_reason": last and last.finish_reason}


def _trl_completion(prompt: Any, messages: list[Message], reply: str, policy: Policy) -> Fields:
    """TRL's completion is a text if the prompt was one, and otherwise the messages that follow it."""
    ids = unpack_ids(b"".join(call.completion_ids for player in policy.players.values() for call in player.calls))
    if not isinstance(prompt, list):
        return {"prompt": prompt, "completion": reply, "completion_ids": ids}
    after = messages[len(prompt) :] if messages[: len(prompt)] == prompt else [{"role": "assistant", "content": reply}]
    return {"prompt": prompt, "completion": after, "completion_ids": ids}
