"""An environment of verifiers' v1 API, in this worker or on a server that someone else runs."""

import copy
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib.metadata import version
from typing import Any

from contracts.tasksets import VERIFIERS_V1, taskset_id
from inflight_common.errors import ConfigError
from inflight_common.user_code import search_working_folder
from orchestrator.worker.envs.agents.gateway import LOOPBACK, Gateway
from orchestrator.worker.envs.interface import (
    DeadlineError,
    Environment,
    Episode,
    Example,
    Examples,
    Policy,
    RoleScores,
    Score,
)
from orchestrator.worker.envs.remote.arguments import Count, HostPort, ZmqAddress, require
from orchestrator.worker.envs.remote.servers import ATTACH_TIMEOUT_S, FrameworkError
from orchestrator.worker.envs.verifiers.players import Players

_REMEDY = f'Name its package as args.taskset, or give it venv = {{ install = ["{VERIFIERS_V1}", "ITS-PACKAGE"] }}.'


def load_environment(
    env: dict[str, Any] | None = None,
    examples: Count | None = None,
    held_out: Count = 0,
    address: ZmqAddress | None = None,
    listen: HostPort = LOOPBACK,
    taskset: str | None = None,
) -> Environment:
    if not (env or taskset):
        raise ConfigError('args names no tasks. Name their package, as in args = { taskset = "my-taskset" }.')
    require("verifiers", _REMEDY)
    if (installed := version("verifiers")).startswith(("0.1.", "0.2.", "0.3.")):
        raise ConfigError(f"it needs verifiers 0.4, and {installed} is installed. {_REMEDY}")
    from verifiers.v1.utils import loaders

    search_working_folder()
    try:
        table = dict(env or {})
        if taskset:
            table["taskset"] = {"id": taskset_id(taskset), **table.get("taskset", {})}
            for name, defaults in _local_agents(loaders.resolve_env_config(copy.deepcopy(table))).items():
                table[name] = defaults | table.get(name, {})
        config = loaders.resolve_env_config(table)
    except ValueError as error:
        raise ConfigError(f"args.env is not valid: {' '.join(str(error).split())}") from None
    if not config.taskset.id:
        raise ConfigError('args.env names no tasks. Add taskset = { id = "..." }.')
    return V1Environment(loaders.load_environment(config), examples, held_out, address, listen)


class V1Environment(Environment):
    def __init__(
        self,
        env: Any,
        examples: int | None = None,
        held_out: int = 0,
        address: str | None = None,
        listen: str = LOOPBACK,
    ) -> None:
        if examples is None and not env.taskset.bounded:
            raise ConfigError("its taskset is endless. Set args.examples to the number of tasks to train on.")
        if address is None:
            _check_agents(env.config)
        self._env = env
        self._tasks = list(env.taskset if examples is None else env.taskset.take(held_out + examples))
        self._held_out = held_out
        self._address = address
        self._gateway = Gateway(listen)
        self._resources = AsyncExitStack()
        self._weights: dict[str, float] = {}  # traces tell them, as they are scored
        self.reward_weights = self._weights

    def examples(self, held_out: bool) -> Examples:
        rows = [
            {"example_id": position, "prompt": task.data.prompt_text, "answer": getattr(task.data, "answer", None)}
            for position, task in enumerate(self._tasks)
        ]
        for row, task in zip(rows, self._tasks, strict=True):
            row["data"] = task.data.model_dump(exclude={"idx"})  # tells tasks with one prompt apart
        return rows[: self._held_out] if held_out else rows[self._held_out :]

    async def start(self) -> None:
        self._gateway.start()
        if self._address is None:
            await self._resources.enter_async_context(self._env.serving())
            return
        from verifiers.v1.serve.client import EnvClient

        self._server = EnvClient(self._address)
        self._resources.push_async_callback(self._server.close)
        try:
            await self._server.wait_for_server_startup(ATTACH_TIMEOUT_S)
        except TimeoutError:
            raise ConfigError(f"no verifiers 0.4 server answers at {self._address}. Start it first.") from None

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        from verifiers.v1.clients import EvalClientConfig, ModelContext
        from verifiers.v1.envs.single_agent import SingleAgentEnv

        task = self._tasks[example["example_id"]]
        # The variable is one that nobody sets: by default, the user's Prime key would be sent.
        client = EvalClientConfig(base_url=self._gateway.base_url, api_key_var="INFLIGHT_NO_KEY")
        players = Players(policy, has_roles=type(self._env).run is not SingleAgentEnv.run)
        with self._gateway.ticket(players.answer) as ticket:
            context = ModelContext(model=ticket, client=client)
            if self._address is None:
                played = await self._env.run_episode(task, context, on_trace=players.note)
            else:
                played = await self._server.run(client, ticket, context.sampling, task.data.model_dump(mode="json"))
        traces = players.settle(played.traces, ticket)
        if not played.ok:
            errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
            kind = DeadlineError if any(each.is_timeout for each in (played, *played.traces)) else FrameworkError
            failure = kind("; ".join(f"{error.type}: {error.message}" for error in errors) or "verifiers ended it")
            failure.add_note("\n".join(error.traceback or "" for error in errors))
            raise failure
        if not traces:
            raise FrameworkError("the policy played no trainable agent. In args.env, leave one without its own model.")
        truncated = {name for name, trace in traces.items() if trace.is_truncated}
        return Episode(policy.transcript, traces, truncated_players=truncated)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[RoleScores]:
        return [{name: self._score(trace) for name, trace in episode.state.items()} for episode in episodes]

    def _score(self, trace: Any) -> Score:
        # `trace.reward` counts a reward that is missing as 0.
        if (missing := [name for name, reward in trace.rewards.items() if reward is None]) or not trace.rewards:
            raise FrameworkError(f"the episode has no reward {', '.join(missing)}".strip())
        self._weights.update({name: reward.weight for name, reward in trace.rewards.items() if reward.weight})
        return Score(trace.reward, trace.metrics | {name: reward.score for name, reward in trace.rewards.items()})

    async def close(self) -> None:
        await self._resources.aclose()


def _local_agents(config: Any) -> dict[str, Any]:
    """verifiers would give each a shell in a hosted sandbox. Here code runs in Docker, and all else in a process."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils import loaders

    needs_container = loaders.task_type(config.taskset.id).NEEDS_CONTAINER
    agents = {}
    for name, agent in agent_config_fields(config).items():
        harness_id = agent.harness.id if agent.harness else loaders.default_harness_id(config.taskset.id)
        is_chat = harness_id == "bash" and not (agent.harness or needs_container)
        harness = loaders.harness_class("null" if is_chat else harness_id)
        if "runtime" not in agent.model_fields_set:
            runtime = "docker" if needs_container or harness.NEEDS_CONTAINER or harness.EXECUTES_CODE else "subprocess"
            agents[name] = {"runtime": {"type": runtime}, **({"harness": {"id": "null"}} if is_chat else {})}
    return agents


def _check_agents(config: Any) -> None:
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils.prime import load_prime_config

    agents = agent_config_fields(config)
    if any(each.retries.max_retries or each.retries.rules for each in (config, *agents.values())):
        raise ConfigError(
            "verifiers' own retries would have the calls of a failed attempt trained on. "
            "In args.env, set retries = { max_retries = 0, rules = [] }; orchestrator.max_retries does that work."
        )
    for name, agent in agents.items():
        if agent.runtime.type == "prime" and not (os.getenv("PRIME_API_KEY") or load_prime_config().get("api_key")):
            raise ConfigError(
                f'the agent "{name}" would run in a Prime sandbox, and there is no PRIME_API_KEY. To chat and call '
                f'tools on this machine, set args.env.{name} = {{ harness.id = "null", runtime.type = "subprocess" }}.'
            )
