"""A worker's view of the servers: sends each call to one that may take it, and elsewhere if that one fails."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio
import msgspec

from contracts.records import Route, label_version, weights_label
from orchestrator.envs.interface import PromptTooLongError
from orchestrator.wakeup import Wakeup
from orchestrator.workers.calls.context import Context
from orchestrator.workers.calls.http import Connections, TransportError
from orchestrator.workers.calls.replies import Completion, error_message, is_too_long
from orchestrator.workers.messages import Load, Run, ServerFailed, SetRoutes

_OVERLOADED = (429, 503)
_MAX_SERVER_ERRORS = 3  # of one call: more, and it is the request that breaks the server
_FIRST_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 5.0


class CallError(Exception):
    """A server refused a call, or gave a reply that can't be trained on."""


@dataclass(frozen=True, slots=True)
class Served:
    completion: Completion
    version: int
    end_version: int


@dataclass(slots=True)
class Itinerary:
    """One rollout's way over the servers. Its turns stay on one, for the prefix cache, while that one can serve."""

    job: Run
    server: str | None
    stranded: bool = False  # its latest call has yet to find a server that works
    delayed_s: float = 0.0  # lost to servers that failed, or were not there


class Servers:
    def __init__(self, settings: Load, report: Callable[[ServerFailed], None]) -> None:
        self._connections = Connections(settings.key)
        self._context = Context(self._connections, settings.max_seq_len)
        self._lineage = settings.lineage
        self._report = report
        self._routes: dict[str, Route] = {}
        self._newest: dict[str, int] = {}
        self._calls: dict[str, set[anyio.CancelScope]] = defaultdict(set)
        self._changed = Wakeup()

    def set_routes(self, message: SetRoutes) -> None:
        self._routes = {route.url: route for route in message.routes}
        self._newest.update((route.url, route.newest) for route in message.routes)
        for url in message.lost:
            self._context.forget(url)
            for scope in self._calls[url]:
                scope.cancel()
        self._changed.notify()

    async def call(self, path: str, request: dict[str, Any], itinerary: Itinerary) -> Served:
        """Tries until a server answers. The rollout's deadline, and the fleet's for an outage, end the trying."""
        backoff_s, server_errors = _FIRST_BACKOFF_S, 0
        since = time.monotonic()
        while True:
            route = await self._choose(itinerary)
            itinerary.delayed_s += time.monotonic() - since
            since = time.monotonic()
            status, content = await self._post(route, path, request)
            if status == 200:
                if served := self._accept(route, content, itinerary.job):
                    return served
            elif status in _OVERLOADED:
                self._report(ServerFailed(route.url, f"it is overloaded (HTTP {status})", overloaded=True))
            elif status is not None:
                server_errors += 1
                if status < 500 or server_errors >= _MAX_SERVER_ERRORS:
                    raise CallError(f"{route.url} answered HTTP {status}: {error_message(content)}")
            itinerary.server, itinerary.stranded = None, True
            await anyio.sleep(backoff_s * random.uniform(0.5, 1.5))
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    async def _choose(self, itinerary: Itinerary) -> Route:
        job = itinerary.job
        route = self._routes.get(itinerary.server or "")
        while route is None or not route.serves(job.min_version, job.max_version):
            fitting = [each for each in self._routes.values() if each.serves(job.min_version, job.max_version)]
            route = min(fitting, key=lambda each: len(self._calls[each.url]), default=None)
            if route is None:
                itinerary.stranded = True
                await self._changed.wait()
        itinerary.server, itinerary.stranded = route.url, False
        return route

    async def _post(self, route: Route, path: str, request: dict[str, Any]) -> tuple[int | None, bytes]:
        """The status is None if no answer came."""
        request = {**request, "model": route.model}
        if self._lineage:
            # Salting by version keeps a call from reading what older weights left in the prefix cache.
            request |= {"cache_salt": weights_label(self._lineage, route.version), "return_weight_versions": True}
        with anyio.CancelScope() as scope:
            self._calls[route.url].add(scope)
            try:
                request = await self._context.fit(route.url, request)
                status, content = await self._connections.post(route.url + path, msgspec.json.encode(request))
                if status == 400 and is_too_long(refusal := error_message(content)):
                    raise await self._context.explain(route.url, request, refusal)
                if status == 413:
                    raise PromptTooLongError(error_message(content))
                return status, content
            except TransportError as error:
                self._report(ServerFailed(route.url, f"a call failed ({error})", overloaded=False))
            finally:
                self._calls[route.url].discard(scope)
        return None, b""

    def _accept(self, route: Route, content: bytes, job: Run) -> Served | None:
        """None if other weights than were promised made the reply, as when the server has just restarted."""
        try:
            completion = msgspec.json.decode(content, type=Completion)
        except msgspec.DecodeError as error:
            raise CallError(f"{route.url} gave a reply that is not an OpenAI completion: {error}") from None
        choice = completion.choices[0]
        if choice.finish_reason in ("abort", "error"):
            self._report(ServerFailed(route.url, "it aborted a call", overloaded=False))
            return None
        if not (self._lineage and choice.weight_versions):
            return Served(completion, route.version, max(route.newest, self._newest[route.url]))
        found = [label_version(span.version, self._lineage) for span in choice.weight_versions]
        versions = [version for version in found if version is not None and version >= route.version]
        if len(versions) < len(found) or (job.max_version is not None and max(versions) > job.max_version):
            self._report(ServerFailed(route.url, "it answered from other weights than it was given", overloaded=False))
            return None
        # The route's version, not the first token's: the prompt may have been computed before an update landed.
        return Served(completion, route.version, max(versions))
