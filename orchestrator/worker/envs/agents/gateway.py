"""A worker's OpenAI-compatible endpoint. A request's key says which rollout it belongs to."""

import secrets
from collections.abc import Iterable

import msgspec

from orchestrator.worker.envs.agents import responses, routes
from orchestrator.worker.envs.agents.http import Request, Response, handling, refusal, serve
from orchestrator.worker.envs.agents.protocol import Json, RequestError, decode
from orchestrator.worker.envs.interface import Endpoint, LimitError, Policy


class Gateway:
    def __init__(self) -> None:
        self._policies: dict[str, Policy] = {}
        self._port: int | None = None

    async def admit(self, policy: Policy) -> Endpoint:
        self._port = self._port or await serve(handling(self._handle))
        key = f"sk-{secrets.token_hex(24)}"
        self._policies[key] = policy
        return Endpoint(f"http://127.0.0.1:{self._port}/v1", key, policy.model)

    def revoke(self, endpoint: Endpoint) -> None:
        del self._policies[endpoint.api_key]

    async def _handle(self, request: Request) -> Response:
        policy = self._policies.get(request.headers.get("authorization", "").rpartition(" ")[2])
        return await respond(policy, request)


async def respond(policy: Policy | None, request: Request, tell_incomplete: bool = True) -> Response:
    """`policy` is that of the rollout that the request belongs to, if there is one.

    Some agents crash on a response that is `incomplete`. Where that would cost the episode its score, don't tell them.
    """
    if policy is None:
        return refusal(401, "invalid_api_key", "This key belongs to no running rollout.")
    path = request.path.removeprefix("/v1").rstrip("/")
    if request.method == "GET" and path.startswith("/models"):
        model = {"id": policy.model, "object": "model", "created": 0, "owned_by": "inflight-rl"}
        return Response(msgspec.json.encode({"object": "list", "data": [model]} if path == "/models" else model))
    if request.method != "POST" or path not in routes.ROUTES:
        known = ", ".join(f"/v1{route}" for route in routes.ROUTES)
        return refusal(404, "unknown_url", f"There is no {request.method} {request.path}. POST to {known}.")
    try:
        body = decode(request.body)
        reply = await routes.answer(policy, path, body)
    except RequestError as error:
        return refusal(400, "invalid_request", str(error))
    except LimitError as error:
        # Agents know this code and these words, and stop or shorten their history.
        return refusal(400, "context_length_exceeded", f"This is beyond the maximum context length: {error}")
    except Exception as error:
        # The policy has noted the failure, and has retried what can be. A 5xx would only be retried again.
        return refusal(400, "call_failed", f"{type(error).__name__}: {error}")
    if reply.get("status") == "incomplete" and not tell_incomplete:
        reply = responses.as_completed(reply)
    if body.get("stream"):
        return Response(_event_stream(routes.ROUTES[path].chunks(reply, body)), content_type="text/event-stream")
    return Response(msgspec.json.encode(reply))


def _event_stream(chunks: Iterable[Json | str]) -> bytes:
    """Sent whole, once the call has ended: until then it may be made again on another server."""
    stream = bytearray()
    for chunk in chunks:
        if isinstance(chunk, dict) and "type" in chunk:
            stream += f"event: {chunk['type']}\n".encode()
        stream += b"data: " + (chunk.encode() if isinstance(chunk, str) else msgspec.json.encode(chunk)) + b"\n\n"
    return bytes(stream)
