"""A model that is none of the run's, such as an opponent or a simulated user. It gets plain OpenAI requests."""

from functools import cache
from typing import Any

import msgspec

from inflight_common.http import Connections, TransportError
from orchestrator.protocol.replies import Completion, error_message
from orchestrator.worker.calls.routing import Failover, Served

_connections = cache(Connections)  # by key


class EndpointError(Exception):
    """By its status an outage is known, which is waited out as that of any service that an environment needs."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class OtherEndpoint:
    def __init__(self, url: str, model: str, key: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"a role's url is {url!r}. Write it as http://host:port/v1")
        self._url, self._model, self._connections = url.rstrip("/"), model, _connections(key)

    async def call(self, path: str, request: dict[str, Any], failover: Failover) -> Served:
        body = msgspec.json.encode({**request, "model": self._model})
        try:
            status, content = await self._connections.post(self._url + path, body)
        except TransportError as error:
            raise EndpointError(f"{self._url} gave no reply ({error})", 503) from None
        if status != 200:
            raise EndpointError(f"{self._url} answered HTTP {status}: {error_message(content)}", status)
        return Served(msgspec.json.decode(content, type=Completion), 0, 0)

    async def count(self, request: dict[str, Any], failover: Failover) -> int | None:
        return None
