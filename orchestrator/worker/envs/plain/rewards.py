"""Plain reward functions. Each takes what it names; one that names `completions` is TRL's, and gets a whole group."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.blocking import Awaited
from orchestrator.worker.envs.interface import RoleScores, Score
from orchestrator.worker.envs.rewards import component_name, finite, of_role, one_each, reward_key, reward_number

Function = Callable[..., Any]
Fields = dict[str, Any]

_TRL_NAMES = {"completions", "prompts", "completion_ids"}
_TRL_COLUMNS = {"prompt": "prompts", "completion": "completions"}


@dataclass(frozen=True, slots=True)
class RewardInputs:
    """What an episode offers to its rewards."""

    fields: Fields  # for a function of one rollout
    trl_fields: Fields  # for a function of a group, which gets a list of each
    parts: Fields  # of the reply, for a function that names them, unless a column has the name
    cut_short: bool  # then fields may be missing, since the rollout function may not have returned
    players: Sequence[str] = ("",)


class _Reward:
    def __init__(self, name: str, function: Function, weight: float) -> None:
        if not callable(function):
            raise ConfigError(f"rewards holds {function!r}, which is not a function.")
        if finite(weight) is None:
            raise ConfigError(f"the weight of {name} is {weight!r}, which is not a finite number.")
        self.name, self.weight = name, float(weight)
        self._call = Awaited(function)
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._required = {each.name for each in named if each.default is each.empty}
        self._bound = set(getattr(function, "keywords", ()))  # by a partial: a column must not override them
        self.names = {each.name for each in named} - self._bound
        self.takes_group = bool(self.names & _TRL_NAMES)

    async def __call__(self, fields: Fields, absent: Any = inspect.Parameter.empty) -> Any:
        missing = sorted(self._required - fields.keys())
        if missing and absent is inspect.Parameter.empty:
            raise TypeError(f"the reward function {self.name} asks for {missing[0]}. It can have: {', '.join(fields)}")
        wanted = {key: fields[key] for key in fields.keys() - self._bound if self._takes_all or key in self.names}
        return await self._call(**wanted, **dict.fromkeys(missing, absent))


class Rewards:
    def __init__(self, functions: Function | Sequence[Function] | Mapping[str, Function], weights: Any) -> None:
        named: dict[str, Function] = {}
        if isinstance(functions, Mapping):
            named.update(functions)
        else:
            for function in [functions] if callable(functions) else functions:
                named[component_name(function, named)] = function
        if isinstance(weights, Mapping):
            if unknown := sorted(weights.keys() - named.keys()):
                raise ConfigError(f"weights names {unknown[0]}, which is none of the rewards: {', '.join(named)}.")
            weights = [weights.get(name, 1.0) for name in named]
        weights = [1.0] * len(named) if weights is None else weights
        if len(weights) != len(named):
            raise ConfigError(f"there are {len(weights)} weights for {len(named)} rewards. Give one for each.")
        self._rewards = [_Reward(name, named[name], weight) for name, weight in zip(named, weights, strict=True)]
        self.weights = {reward.name: reward.weight for reward in self._rewards if reward.weight}
        self.need_group = any(reward.takes_group for reward in self._rewards)
        self.need_ids = any("completion_ids" in reward.names for reward in self._rewards)

    async def score(self, inputs: Sequence[RewardInputs], trainer_state: object) -> list[Score | RoleScores]:
        """The functions run one after the other, as one may leave something for the next."""
        components: list[Fields] = [{} for _ in inputs]
        for reward in self._rewards:
            if reward.takes_group:
                values = await _score_group(reward, inputs, trainer_state, components)
                if all(value is None for value in values):
                    continue  # TRL's way to say that it doesn't apply to this example
            else:
                values = await asyncio.gather(*(_score_one(reward, each) for each in inputs))
            for own, value, each in zip(components, values, inputs, strict=True):
                if isinstance(value, Mapping) and any(each.players):
                    own[reward.name] = value
                elif reward.weight or finite(value) is not None:
                    own[reward.name] = reward_number(value, reward.name)
        if not self.weights.keys() & components[0].keys():
            raise ValueError("no reward function with a weight gave a reward")
        return [
            {name: self._total(self._of_player(own, name)) for name in each.players}
            if any(each.players)
            else self._total(own)
            for own, each in zip(components, inputs, strict=True)
        ]

    def _total(self, components: dict[str, float]) -> Score:
        return Score(sum(weight * components.get(name, 0.0) for name, weight in self.weights.items()), components)

    def _of_player(self, components: Fields, player: str) -> dict[str, float]:
        """A number is every role's. A metric may leave a role out."""
        own = {}
        for name, value in components.items():
            if isinstance(value, Mapping):
                value = of_role(value, player) if name in self.weights else value.get(reward_key(value, player))
            if name in self.weights or finite(value) is not None:
                own[name] = reward_number(value, name)
        return own


async def _score_one(reward: _Reward, inputs: RewardInputs) -> Any:
    fields = {name: inputs.parts[name] for name in reward.names & inputs.parts.keys()} | inputs.fields
    return await (reward(fields, None) if inputs.cut_short else reward(fields))


async def _score_group(
    reward: _Reward, inputs: Sequence[RewardInputs], trainer_state: object, components: list[Fields]
) -> list[Any]:
    def log_metric(name: str, value: float) -> None:
        for own in components:
            own.setdefault(name, value)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for each, value in zip(inputs, values, strict=False):
            each.fields["notes"].append(f"{column}: {value}")

    keys = dict.fromkeys(key for each in inputs for key in each.trl_fields)
    fields: Fields = {name: [each.parts[name] for each in inputs] for name in reward.names & inputs[0].parts.keys()}
    fields |= {_TRL_COLUMNS.get(key, key): [each.trl_fields.get(key) for each in inputs] for key in keys}
    fields |= {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
    all_cut = all(each.cut_short for each in inputs)
    values = await (reward(fields, [None] * len(inputs)) if all_cut else reward(fields))
    return one_each(values, len(inputs), reward.name)
