"""HTTP connections for thousands of requests at once."""

from collections import defaultdict

import httpx

_CONNECT_TIMEOUT_S = 30
KEEP_ALIVE_S = 4  # uvicorn, under both servers, closes an idle connection after 5


class Connections:
    """One transport for each request in flight, reused.

    httpx's own pool looks at every connection on every request, so its cost grows with the square of their number.
    A request has no read deadline of its own: its rollout's deadline ends it.
    """

    def __init__(self, key: str) -> None:
        self._headers = httpx.Headers({"Content-Type": "application/json"})
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._tls = httpx.create_ssl_context()
        self._idle: dict[str, list[httpx.AsyncHTTPTransport]] = defaultdict(list)
        self._urls: dict[str, httpx.URL] = {}

    async def post(self, url: str, body: bytes) -> tuple[int, bytes]:
        return await self.request("POST", url, body)

    async def request(self, method: str, url: str, body: bytes = b"") -> tuple[int, bytes]:
        """Cancelling this closes the connection, which stops the request on the server."""
        if url not in self._urls:
            self._urls[url] = httpx.URL(url)
        timeout = {"timeout": {"connect": _CONNECT_TIMEOUT_S}}
        request = httpx.Request(method, self._urls[url], headers=self._headers, content=body, extensions=timeout)
        idle = self._idle[url]
        limits = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE_S)
        transport = idle.pop() if idle else httpx.AsyncHTTPTransport(verify=self._tls, limits=limits)
        response = await transport.handle_async_request(request)
        content = await response.aread()
        idle.append(transport)
        return response.status_code, content
