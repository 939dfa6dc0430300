"""NeMo Gym's rows and servers, unchanged, behind our interface.

Gym's own training path wants each prompt to extend the tokens of the last. We record each call by itself, so nothing
here depends on the weights staying the same within an episode.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
from starlette.requests import Request
from starlette.responses import Response

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.agents import routes
from orchestrator.worker.envs.agents.gateway import LOOPBACK, Gateway, respond
from orchestrator.worker.envs.agents.http import json_response
from orchestrator.worker.envs.agents.protocol import Json
from orchestrator.worker.envs.agents.responses import Responses
from orchestrator.worker.envs.interface import Environment, Episode, Example, Examples, LimitError, Policy, Score
from orchestrator.worker.envs.remote.arguments import HostPort, Url, exactly_one, read_rows, require
from orchestrator.worker.envs.remote.servers import FrameworkError, await_server

if TYPE_CHECKING:
    from orchestrator.worker.envs.nemo_gym.servers import GymServers

_REQUEST = "responses_create_params"
_NO_ROOM: Json = {  # what Gym's own model servers say when the context is full; its agents then stop and verify
    "id": "resp_no_room",
    "object": "response",
    "created_at": 0,
    "model": "policy",
    "status": "incomplete",
    "incomplete_details": {"reason": "max_output_tokens"},
    "output": [
        {
            "type": "message",
            "id": "msg_no_room",
            "role": "assistant",
            "status": "incomplete",
            "content": [{"type": "output_text", "text": "", "annotations": []}],
        }
    ],
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}


def load_environment(
    path: str,
    held_out: str | None = None,
    configs: list[str] | None = None,
    overrides: dict[str, Any] | None = None,
    agent: str | None = None,
    agent_url: Url | None = None,
    listen: HostPort | None = None,
    resources_url: Url | None = None,
) -> Environment:
    exactly_one(configs=configs, agent_url=agent_url, resources_url=resources_url)
    if (agent or overrides) and configs is None:
        raise ConfigError("args.agent and args.overrides go with args.configs.")
    if bool(listen) != bool(agent_url):
        raise ConfigError("args.agent_url and args.listen, the address that Gym has for its model, go together.")
    if resources_url:
        return ResourcesEnvironment(_read(path, held_out, Path), resources_url.rstrip("/"))
    if agent_url:
        return AgentEnvironment(_read(path, held_out, Path), listen or LOOPBACK, agent_url.rstrip("/"))
    require("nemo_gym", 'Give the environment venv = { install = ["nemo-gym"], python = "3.13" }.')
    from orchestrator.worker.envs.nemo_gym.servers import GymServers, find

    servers, rows = GymServers(configs or [], overrides or {}), _read(path, held_out, find)
    for example in (*rows[False], *rows[True]):
        example["agent"] = servers.choose_agent(agent or (example["row"].get("agent_ref") or {}).get("name"))
    return AgentEnvironment(rows, LOOPBACK, servers)


def _read(path: str, held_out: str | None, find: Callable[[str], Path]) -> dict[bool, list[Json]]:
    def examples(file: str | None) -> list[Json]:
        rows = read_rows(find(file), _REQUEST) if file else []
        return [
            {"prompt": row[_REQUEST].get("input"), "answer": row.get("expected_answer"), "row": row} for row in rows
        ]

    return {False: examples(path), True: examples(held_out)}


class _GymEnvironment(Environment):
    def __init__(self, rows: dict[bool, list[Json]]) -> None:
        self._rows = rows
        self._tls = httpx.create_ssl_context()

    def examples(self, held_out: bool) -> Examples:
        return self._rows[held_out]

    def _client(self, url: str, cookies: httpx.Cookies | None = None) -> httpx.AsyncClient:
        """One for each episode, since its cookies are the session. The rollout's deadline ends its requests."""
        return httpx.AsyncClient(base_url=url, cookies=cookies, verify=self._tls, timeout=None, trust_env=False)


class AgentEnvironment(_GymEnvironment):
    """An agent server plays and verifies each row, and calls us as its model."""

    def __init__(self, rows: dict[bool, list[Json]], listen: str, agents: "str | GymServers") -> None:
        super().__init__(rows)
        self._gateway = Gateway(listen)
        self._agents = agents  # the URL of a running one, or servers to start
        self._urls: dict[str | None, str] = {}

    async def start(self) -> None:
        self._gateway.start()
        if isinstance(self._agents, str):
            await await_server(self._agents)
            self._urls[None] = self._agents
        else:
            names = {example["agent"] for rows in self._rows.values() for example in rows}
            self._urls.update(await self._agents.start(names, self._gateway.host, self._gateway.port))

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        row = example["row"]
        with self._gateway.ticket(partial(_answer, policy)) as ticket:
            ticketed = {**row, _REQUEST: {**row[_REQUEST], "user": ticket}, "_ng_rollout_id": ticket}
            async with self._client(self._urls[example.get("agent")]) as client:
                verdict = await _post(client, "/run", ticketed)
        return Episode(policy.transcript, _score(row, verdict), truncated=verdict.get("truncated") is True)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        return [episode.state for episode in episodes]

    async def close(self) -> None:
        if not isinstance(self._agents, str):
            self._agents.close()


class ResourcesEnvironment(_GymEnvironment):
    """We are the agent: seed a session, pass on tool calls until the model makes none, and verify."""

    def __init__(self, rows: dict[bool, list[Json]], url: str) -> None:
        super().__init__(rows)
        self._url = url

    async def start(self) -> None:
        await await_server(self._url)

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        request = example["row"][_REQUEST]
        prompt = request["input"]
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tools = {tool.get("name") for tool in request.get("tools") or []}
        response, output, tool_errors = _NO_ROOM, list[Json](), 0
        async with self._client(self._url) as client:
            await _post(client, "/seed_session", example["row"])
            while True:
                try:
                    response = await routes.answer(Responses(policy, {**request, "input": [*prompt, *output]}))
                except LimitError:
                    response = _NO_ROOM
                output += response["output"]
                calls = [item for item in response["output"] if item["type"] == "function_call"]
                if response["incomplete_details"] or not calls:
                    break
                for call in calls:
                    text, went_wrong = await _call_tool(client, call, tools)
                    output.append({"type": "function_call_output", "call_id": call["call_id"], "output": text})
                    tool_errors += went_wrong
        return Episode(policy.transcript, ({**response, "output": output}, client.cookies), tool_errors=tool_errors)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        scores = []
        for response, cookies in (episode.state for episode in episodes):
            async with self._client(self._url, cookies) as client:
                verdict = await _post(client, "/verify", {**example["row"], "response": response})
            scores.append(_score(example["row"], verdict))
        return scores


async def _answer(policy: Policy, request: Request, body: bytes) -> Response:
    try:
        return await respond(policy, request, body)
    except LimitError:
        if not request.scope["path"].endswith("/responses"):
            raise
        return json_response(_NO_ROOM)


async def _call_tool(client: httpx.AsyncClient, call: Json, tools: set[str]) -> tuple[str, bool]:
    """What the model is told, and whether the call went wrong. By Gym's rules, a tool's error is for the model."""
    if call["name"] not in tools:  # any route would answer, /verify too
        return json.dumps({"error": f"There is no tool {call['name']}."}), True
    try:
        arguments = json.loads(call["arguments"])
    except ValueError as error:
        return json.dumps({"error": f"The arguments are not JSON: {error}"}), True
    headers = {"Content-Type": "application/json"}
    response = await client.post(f"/{call['name']}", content=json.dumps(arguments), headers=headers)
    return response.text, response.is_error


async def _post(client: httpx.AsyncClient, path: str, body: Json) -> Json:
    response = await client.post(path, json=body)
    if not response.is_success:
        status = response.status_code
        raise FrameworkError(f"{response.url} answered HTTP {status}: {response.text[:1000]}", status)
    return dict(response.json())


def _score(row: Json, verdict: Json) -> Score:
    """Gym marks a failure, and gives it a reward of 0 all the same."""
    older = verdict.get("instance_config")
    masked = verdict.get("mask_sample") or (isinstance(older, dict) and older.get("mask_sample"))
    if masked or verdict.get("_ng_failure_class"):
        kind = verdict.get("failure_kind") or verdict.get("_ng_failure_class") or "mask_sample"
        raise FrameworkError(f"NeMo Gym reports a failure ({kind}): {verdict.get('failure_reason') or 'no reason'}")
    if verdict.get("verification_skipped") or not isinstance(verdict.get("reward"), int | float):
        raise FrameworkError("NeMo Gym did not verify the episode, or gave no reward")
    figures = {name: value for name, value in verdict.items() if name not in {*row, "reward", "mask_sample"}}
    figures |= verdict.get("reward_components") or {}
    numbers = {name: value for name, value in figures.items() if isinstance(value, int | float)}
    return Score(verdict["reward"], numbers)
