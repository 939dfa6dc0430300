"""The model's address, for frameworks that can't send a key for each rollout.

They do pass a request's `model` or `user` along, or put an id in its path. So a rollout gets a secret ticket to put
there, which dies with it. One address for all also spares them a new HTTP client for each rollout.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.agents.gateway import respond
from orchestrator.worker.envs.agents.http import Handler, serve
from orchestrator.worker.envs.notices import warn_once

LOOPBACK = "127.0.0.1:0"
_NEMO_GYM_PREFIX = re.compile(r"/ng-rollout/([^/]+)(?:/training-token-capture)?")


class _Tickets(msgspec.Struct):
    model: str | None = None
    user: str | None = None


class ModelProxy:
    def __init__(self, listen: str) -> None:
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

    async def _handle(self, request: Request, body: bytes) -> Response:
        try:
            named = msgspec.json.decode(body, type=_Tickets)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            named = _Tickets()
        tickets = [named.user, named.model]
        if prefix := _NEMO_GYM_PREFIX.match(request.scope["path"]):
            tickets.append(prefix[1])
            request.scope["path"] = prefix.string[prefix.end() :]
        for ticket in tickets:
            if ticket in self._handlers:
                return await self._handlers[ticket](request, body)
        if request.method == "POST" and not any(ticket and ticket.startswith("rollout-") for ticket in tickets):
            warn_once("a call to the model named no rollout, and was refused. See docs/frameworks.md")
        return await respond(None, request, body)
