"""An environment of verifiers' v1 API, in this worker or on a server that someone else runs."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.agents.gateway import LOOPBACK, Gateway, respond
from orchestrator.worker.envs.interface import DeadlineError, Environment, Episode, Example, Examples, Policy, Score
from orchestrator.worker.envs.remote.arguments import Count, HostPort, ZmqAddress, require
from orchestrator.worker.envs.remote.servers import ATTACH_TIMEOUT_S, FrameworkError

_REMEDY = 'Give the environment venv = { install = ["verifiers>=0.4,<0.5", "ITS-PACKAGE"] }.'


def load_environment(
    env: dict[str, Any],
    examples: Count | None = None,
    held_out: Count = 0,
    address: ZmqAddress | None = None,
    listen: HostPort = LOOPBACK,
) -> Environment:
    require("verifiers", _REMEDY)
    if (installed := version("verifiers")).startswith(("0.1.", "0.2.", "0.3.")):
        raise ConfigError(f"it needs verifiers 0.4, and {installed} is installed. {_REMEDY}")
    from verifiers.v1.utils import loaders

    try:
        config = loaders.resolve_env_config(env)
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

        task = self._tasks[example["example_id"]]
        # The variable is one that nobody sets: by default, the user's Prime key would be sent.
        client = EvalClientConfig(base_url=self._gateway.base_url, api_key_var="INFLIGHT_NO_KEY")
        # verifiers does not score an episode whose harness has crashed.
        with self._gateway.ticket(partial(respond, policy, tell_incomplete=False)) as ticket:
            context = ModelContext(model=ticket, client=client)
            if self._address is None:
                played = await self._env.run_episode(task, context)
            else:
                played = await self._server.run(client, ticket, context.sampling, task.data.model_dump(mode="json"))
        if not played.ok:
            errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
            kind = DeadlineError if any(each.is_timeout for each in (played, *played.traces)) else FrameworkError
            failure = kind("; ".join(f"{error.type}: {error.message}" for error in errors) or "verifiers ended it")
            failure.add_note("\n".join(error.traceback or "" for error in errors))
            raise failure
        trace = _policy_trace(played, ticket)
        return Episode(policy.transcript, trace, truncated=trace.is_truncated)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        return [self._score(episode.state) for episode in episodes]

    def _score(self, trace: Any) -> Score:
        # `trace.reward` counts a reward that is missing as 0.
        if (missing := [name for name, reward in trace.rewards.items() if reward is None]) or not trace.rewards:
            raise FrameworkError(f"the episode has no reward {', '.join(missing)}".strip())
        self._weights.update({name: reward.weight for name, reward in trace.rewards.items() if reward.weight})
        return Score(trace.reward, trace.metrics | {name: reward.score for name, reward in trace.rewards.items()})

    async def close(self) -> None:
        await self._resources.aclose()


def _policy_trace(played: Any, ticket: str) -> Any:
    """A rollout has one reward for all its calls, so they must all belong to one trace, which is trainable."""
    traces = [trace for trace in played.traces if trace.agent.config.model == ticket]
    if len(traces) != 1 or not traces[0].agent.trainable:
        seats = ", ".join(f"{t.agent.name}{'' if t.agent.trainable else ' (not trainable)'}" for t in traces)
        raise FrameworkError(
            f"the policy must play one trainable agent, once, and it played: {seats or 'none'}. "
            "In args.env, give each other agent a model and a client of its own."
        )
    return traces[0]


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
