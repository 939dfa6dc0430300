"""Each run of an agent in a verifiers v1 episode is a player. verifiers names its trace in every call."""

from collections.abc import Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from orchestrator.worker.envs.agents.gateway import respond
from orchestrator.worker.envs.interface import Policy


class Players:
    """They are named early, so that an episode which times out is compared with the others of its group."""

    def __init__(self, policy: Policy, has_roles: bool) -> None:
        self._policy, self._has_roles = policy, has_roles
        self._traces: dict[str, Any] = {}  # a server tells them only at the end

    def note(self, trace: Any) -> None:
        self._traces[trace.id] = trace

    async def answer(self, request: Request, body: bytes) -> Response:
        trace_id = request.headers.get("x-session-id")
        player = self._player(trace_id) if trace_id else self._policy.role("judge", trained=False)
        # verifiers does not score an episode whose harness has crashed.
        return await respond(player, request, body, tell_incomplete=False)

    def settle(self, traces: Iterable[Any], model: str) -> dict[str, Any]:
        """The traces that are trained on, by their players' names. `model` is the policy's name in this episode."""
        self._traces = {trace.id: trace for trace in traces if trace.agent.config.model == model}
        for trace_id in self._traces:
            self._player(trace_id)
        return {self._name(trace): trace for trace in self._traces.values() if trace.agent.trainable}

    def _player(self, trace_id: str) -> Policy:
        if not self._has_roles:
            return self._policy
        player, trace = self._policy.role(f"trace#{trace_id}"), self._traces.get(trace_id)
        player.rename(self._name(trace) if trace and trace.agent.trainable else None)
        return player

    def _name(self, trace: Any) -> str:
        return f"{trace.agent.name}#{trace.id}" if self._has_roles else ""
