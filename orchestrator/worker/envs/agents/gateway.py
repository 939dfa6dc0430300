"""The model's address for agents. A request names its rollout by a secret ticket, which dies with the rollout.

An agent sends the ticket in its key. Frameworks that can't send a key for each rollout do pass a request's `model` or
`user` along, or put an id in its path. One address for all also spares them a new HTTP client for each rollout.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.agents import responses, routes, streams
from orchestrator.worker.envs.agents.http import Handler, json_response, serve
from orchestrator.worker.envs.agents.protocol import Json, RequestError, decode
from orchestrator.worker.envs.interface import Endpoint, Policy
from orchestrator.worker.envs.notices import warn_once

LOOPBACK = "127.0.0.1:0"
_NEMO_GYM_PREFIX = re.compile(r"/ng-rollout/([^/]+)(?:/training-token-capture)?")


class _Tickets(msgspec.Struct):
    model: str | None = None
    user: str | None = None


class Gateway:
    def __init__(self, listen: str = LOOPBACK) -> None:
        self.host, _, port = listen.rpartition(":")
        self.port = int(port)
        self._handlers: dict[str | None, Handler] = {}

    @property
    def base_url(self) -> str:
        return f"http://{self.host}:{self.port}/v1"

    def start(self) -> None:
        try:
            self.port = serve(self._handle, self.host, self.port)
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"args.listen: can't listen on {self.host}:{self.port} ({error}). Name an address of this machine, "
                "and a free port. A fixed port serves one worker only."
            ) from None

    @contextmanager
    def ticket(self, handler: Handler) -> Iterator[str]:
        ticket = f"rollout-{secrets.token_hex(16)}"
        self._handlers[ticket] = handler
        try:
            yield ticket
        finally:
            del self._handlers[ticket]

    @contextmanager
    def endpoint(self, policy: Policy) -> Iterator[Endpoint]:
        with self.ticket(partial(respond, policy)) as ticket:
            yield Endpoint(self.base_url, f"sk-{ticket}", policy.model)

    async def _handle(self, request: Request, body: bytes) -> Response:
        headers = (request.headers.get(name, "") for name in ("authorization", "x-api-key"))
        keys = [header.rpartition(" ")[2].removeprefix("sk-") for header in headers]
        for key in keys:
            if key in self._handlers:
                return await self._handlers[key](request, body)
        try:
            named = msgspec.json.decode(body, type=_Tickets)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            named = _Tickets()
        tickets = [*keys, named.user, named.model]
        if prefix := _NEMO_GYM_PREFIX.match(request.scope["path"]):
            tickets.append(prefix[1])
            request.scope["path"] = prefix.string[prefix.end() :]
        for ticket in tickets:
            if ticket in self._handlers:
                return await self._handlers[ticket](request, body)
        if request.method == "POST" and not any(ticket and ticket.startswith("rollout-") for ticket in tickets):
            warn_once("a call to the model named no rollout, and was refused. See docs/frameworks.md")
        return await respond(None, request, body)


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
    if request.method == "POST" and path == routes.COUNT_TOKENS:
        return json_response(await routes.count_tokens(policy, decode(body)))
    if request.method != "POST" or path not in routes.PROTOCOLS:
        known = ", ".join(f"/v1{route}" for route in routes.PROTOCOLS)
        message = f"There is no {request.method} {request.scope['path']}. POST to {known}."
        raise RequestError(message, 404, "unknown_url")
    translation = routes.PROTOCOLS[path](policy, decode(body))

    async def answer() -> Json:
        response = await routes.answer(translation)
        hidden = response.get("status") == "incomplete" and not tell_incomplete
        return responses.as_completed(response) if hidden else response

    if translation.body.get("stream"):
        return await streams.stream(translation, answer())
    return json_response(await answer())
