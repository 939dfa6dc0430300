"""A worker's OpenAI-compatible endpoint. A request's key says which rollout it belongs to."""

import secrets
from collections.abc import Iterable

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.worker.envs.agents import responses, routes
from orchestrator.worker.envs.agents.http import json_response, serve
from orchestrator.worker.envs.agents.protocol import Json, RequestError, decode
from orchestrator.worker.envs.interface import Endpoint, Policy


class Gateway:
    def __init__(self) -> None:
        self._policies: dict[str, Policy] = {}
        self._port = serve(self._handle)

    def admit(self, policy: Policy) -> Endpoint:
        key = f"sk-{secrets.token_hex(24)}"
        self._policies[key] = policy
        return Endpoint(f"http://127.0.0.1:{self._port}/v1", key, policy.model)

    def revoke(self, endpoint: Endpoint) -> None:
        del self._policies[endpoint.api_key]

    async def _handle(self, request: Request, body: bytes) -> Response:
        policy = self._policies.get(request.headers.get("authorization", "").rpartition(" ")[2])
        return await respond(policy, request, body)


async def respond(policy: Policy | None, request: Request, body: bytes, tell_incomplete: bool = True) -> Response:
    """`policy` is that of the rollout that the request belongs to, if there is one. `serve` words what this raises.

    Some agents crash on a response that is `incomplete`. Where that would cost the episode its score, don't tell them.
    """
    if policy is None:
        raise RequestError("This key belongs to no running rollout.", 401, "invalid_api_key")
    path = request.scope["path"].removeprefix("/v1").rstrip("/")
    if request.method == "GET" and path.startswith("/models"):
        model = {"id": policy.model, "object": "model", "created": 0, "owned_by": "inflight-rl"}
        return json_response({"object": "list", "data": [model]} if path == "/models" else model)
    if request.method != "POST" or path not in routes.PROTOCOLS:
        known = ", ".join(f"/v1{route}" for route in routes.PROTOCOLS)
        message = f"There is no {request.method} {request.scope['path']}. POST to {known}."
        raise RequestError(message, 404, "unknown_url")
    translation = routes.PROTOCOLS[path](policy, decode(body))
    response = await routes.answer(translation)
    if response.get("status") == "incomplete" and not tell_incomplete:
        response = responses.as_completed(response)
    if translation.body.get("stream"):
        return Response(_event_stream(translation.events(response)), media_type="text/event-stream")
    return json_response(response)


def _event_stream(events: Iterable[Json | str]) -> bytes:
    """Sent whole, once the call has ended: until then it may be made again on another server."""
    stream = bytearray()
    for event in events:
        if isinstance(event, dict) and "type" in event:
            stream += f"event: {event['type']}\n".encode()
        stream += b"data: " + (event.encode() if isinstance(event, str) else msgspec.json.encode(event)) + b"\n\n"
    return bytes(stream)
