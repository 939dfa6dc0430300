"""A verifiers 0.3 environment server that someone else runs.

It plays and scores a group in one request. So a group's rollouts wait for each other, and go as that one request:
sent singly, a group rubric would see groups of one.
"""

from collections.abc import Callable, Sequence
from typing import Any

from loguru import logger
from starlette.requests import Request
from starlette.responses import Response

from inflight_common.errors import ConfigError
from orchestrator.worker.envs import discovery
from orchestrator.worker.envs.agents.gateway import LOOPBACK, Gateway, respond
from orchestrator.worker.envs.barrier import GroupBarrier
from orchestrator.worker.envs.interface import Environment, Episode, Example, Examples, Policy, Score
from orchestrator.worker.envs.remote.arguments import HostPort, ZmqAddress, exactly_one, read_rows, require
from orchestrator.worker.envs.remote.servers import ATTACH_TIMEOUT_S, FrameworkError

_HEADER = "x-trajectory"
_POLICY_FAULTS = ("ToolParseError", "EmptyModelResponseError")  # the server ends such a rollout, and scores it


def load_environment(
    address: ZmqAddress,
    env: str | None = None,
    env_args: dict[str, Any] | None = None,
    path: str | None = None,
    held_out: str | None = None,
    listen: HostPort = LOOPBACK,
) -> Environment:
    """The server does not hand out its examples. They come from a copy of the environment, or from files."""
    exactly_one(env=env, path=path)
    if (env_args and not env) or (held_out and not path):
        raise ConfigError("args.env_args goes with args.env, and args.held_out with args.path.")
    require("verifiers", 'Add "verifiers>=0.3.1,<0.4" to venv.install.')
    require("verifiers.legacy", 'Servers of verifiers 0.4 are attached with id = "verifiers-v1" and args.address.')
    logger.warning("a verifiers server scores a reward function's exception as 0, and tells only its own log")
    if env:
        copy = discovery.load(env, env_args or {})
        served = ServedEnvironment(address, listen, copy.examples)
        served.reward_weights, served.eval_metric = copy.reward_weights, copy.eval_metric
        return served
    return ServedEnvironment(address, listen, lambda wanted: _rows(held_out if wanted else path))


def _rows(path: str | None) -> list[Example]:
    rows = read_rows(path, "prompt") if path else []
    return [{"example_id": position, **row} for position, row in enumerate(rows)]


class ServedEnvironment(Environment):
    def __init__(self, address: str, listen: str, examples: Callable[[bool], Examples]) -> None:
        self._address = address
        self._examples = examples
        self._gateway = Gateway(listen)
        self._groups = GroupBarrier(self._play)

    def examples(self, held_out: bool) -> Examples:
        return self._examples(held_out)

    async def start(self) -> None:
        from verifiers.legacy.serve import ZMQEnvClient

        self._gateway.start()
        self._server = ZMQEnvClient(self._address)
        try:
            await self._server.wait_for_server_startup(ATTACH_TIMEOUT_S)
        except TimeoutError:
            raise ConfigError(f"no verifiers 0.3 server answers at {self._address}. Start it first.") from None

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        return await self._groups.join(example, policy)

    async def _play(self, example: Example, policies: Sequence[Policy]) -> list[Episode]:
        from verifiers.legacy.types import ClientConfig

        free, by_trajectory = list(policies), dict[str, Policy]()
        strays = 0

        async def answer(request: Request, body: bytes) -> Response:
            nonlocal strays
            trajectory = request.headers.get(_HEADER, "")
            if trajectory and trajectory not in by_trajectory and free:
                by_trajectory[trajectory] = free.pop(0)
            strays += trajectory not in by_trajectory
            return await respond(by_trajectory.get(trajectory), request, body)

        client = ClientConfig(
            api_base_url=self._gateway.base_url,
            api_key_var="INFLIGHT_NO_KEY",  # by default, the user's Prime key would be sent
            max_retries=0,  # a call that is sent again would be recorded twice
            extra_headers_from_state={_HEADER: "trajectory_id"},
        )
        with self._gateway.ticket(answer) as ticket:
            inputs = [dict(example) for _ in policies]
            outputs = await self._server.run_group(inputs, client, ticket, {}, state_columns=["trajectory_id"])
        if strays:
            raise FrameworkError("the server called the model outside the group's rollouts, or began them again")
        episodes = {}
        for output in outputs:
            policy = by_trajectory.get(output["trajectory_id"]) or free.pop()
            episodes[policy.index] = _episode(output, policy)
        return [episodes[policy.index] for policy in policies]

    def needs_group(self, example: Example) -> bool:
        return True  # so that a bad score fails the whole group: a rollout can't be played again alone

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        return [Score(episode.state["reward"], dict(episode.state["metrics"] or {})) for episode in episodes]

    async def close(self) -> None:
        await self._server.close()


def _episode(output: dict[str, Any], policy: Policy) -> Episode:
    error = output.get("error") or {}
    if error and error["error"] not in _POLICY_FAULTS:
        raise FrameworkError(f"on the server: {error['error_chain_repr']}")
    tool_errors = int(error.get("error") == "ToolParseError")
    return Episode(policy.transcript, output, truncated=bool(output["is_truncated"]), tool_errors=tool_errors)
