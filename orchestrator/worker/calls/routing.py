"""A worker's view of the servers: sends each call to one that may take it, and elsewhere if that one fails."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import anyio
import msgspec

from contracts.records import Route, label_version, weights_label
from inflight_common.http import ConnectError, Connections, TransportError
from inflight_common.runtime import clock
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.protocol.messages import Load, RunRollout, ServerFailed, SetRoutes
from orchestrator.protocol.replies import Completion, error_message
from orchestrator.worker.calls.context import Context
from orchestrator.worker.calls.images import has_images, salted
from orchestrator.worker.envs.interface import PromptTooLongError

_OVERLOADED = (429, 503)
_MAX_FAILURES = 5  # of one call. A server's restart may cost it two or three; more, and the request is at fault
_FIRST_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 5.0
# The last is what vLLM says of a prompt that fills the context exactly.
_TOO_LONG = ("context length", "maximum model length", "context_length_exceeded", "must be at least 1, got 0")


class CallError(Exception):
    """A server refused a call, or gave a reply that can't be trained on."""


class _AttemptError(Exception):
    """Trying again may help. An attempt that no server took on is not counted against the call."""

    def __init__(self, cause: str, counts: bool = True) -> None:
        super().__init__(cause)
        self.counts = counts


@dataclass(frozen=True, slots=True)
class Served:
    completion: Completion
    version: int
    end_version: int


@dataclass
class _Copy:
    """The data-parallel copy of the model that has a group's prompt in its prefix cache."""

    rank: int


@dataclass(slots=True)
class Failover:
    """One rollout's way over the servers. Its turns stay on one, for the prefix cache, while that one can serve."""

    job: RunRollout
    server: str | None
    stranded: bool = False  # its latest call has yet to find a server that works
    delayed_s: float = 0.0  # lost to servers that failed, or were not there
    calls: int = 0  # begun so far
    copy: _Copy | None = None


class Router:
    def __init__(self, settings: Load, report: Callable[[ServerFailed], None]) -> None:
        self._connections = Connections(settings.key, settings.loopback)
        self._context = Context(self._connections, settings.max_seq_len)
        self._lineage = settings.lineage
        self._seed = None if settings.seed is None else f"{settings.seed} {settings.label}"
        self._report = report
        self._routes: dict[str, Route] = {}
        self._newest: dict[str, int] = {}
        self._calls: dict[str, set[anyio.CancelScope]] = defaultdict(set)
        # By server and group, for as long as one of the group's rollouts is there to hold it.
        self._copies: WeakValueDictionary[tuple[str, int], _Copy] = WeakValueDictionary()
        self._calls_of_copy: Counter[tuple[str, int | None]] = Counter()
        self._changed = Wakeup()

    def set_routes(self, message: SetRoutes) -> None:
        self._routes = {route.url: route for route in message.routes}
        self._newest.update((route.url, route.newest) for route in message.routes)
        for url in message.lost:
            self._context.forget(url)
            for scope in self._calls[url]:
                scope.cancel()
        self._changed.notify()

    async def call(self, path: str, request: dict[str, Any], failover: Failover) -> Served:
        """The rollout's deadline, and the fleet's for an outage, end a wait for a server that takes the call."""
        request = self._seeded(request, failover)
        backoff_s, failures = _FIRST_BACKOFF_S, 0
        since = clock.now()
        while True:
            route = await self._choose(failover)
            failover.delayed_s += clock.now() - since
            since = clock.now()
            try:
                served = self._accept(route, await self._post(route, path, request, failover), failover.job)
                if not await self._context.restore(route.url, request, served.completion):
                    raise _AttemptError("did not give the text of a reply's tokens")
                return served
            except _AttemptError as error:
                failures += error.counts
                if failures >= _MAX_FAILURES:
                    raise CallError(
                        f"a call failed {failures} times. The last time, {route.url} {error}. See the server's log."
                    ) from None
            failover.server, failover.stranded = None, True
            await anyio.sleep(backoff_s * random.uniform(0.5, 1.5))
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    async def count(self, request: dict[str, Any], failover: Failover) -> int | None:
        route = await self._choose(failover)
        try:
            return await self._context.count(route.url, {**request, "model": route.model})
        except TransportError:
            return None

    def _seeded(self, request: dict[str, Any], failover: Failover) -> dict[str, Any]:
        """An evaluation draws the same numbers in any order of arrival. Training doesn't: seeds slow vLLM down."""
        job = failover.job
        failover.calls += 1
        if self._seed is None or not job.evaluation:
            return request
        draws = random.Random(f"{self._seed} {job.example} {job.index} {failover.calls}")
        return {**request, "seed": draws.getrandbits(31)}

    async def _choose(self, failover: Failover) -> Route:
        job = failover.job
        route = self._routes.get(failover.server or "")
        while route is None or not route.serves(job.min_version, job.max_version):
            fitting = [each for each in self._routes.values() if each.serves(job.min_version, job.max_version)]
            route = min(fitting, key=lambda each: len(self._calls[each.url]), default=None)
            if route is None:
                failover.stranded = True
                await self._changed.wait()
        failover.server, failover.stranded = route.url, False
        return route

    def _choose_copy(self, route: Route, failover: Failover) -> int | None:
        """The least busy one when the group arrives. Left to itself, vLLM would deal its calls out to them all."""
        if route.copies == 1:
            return None
        group_id = failover.job.group_id
        copy = self._copies.get((route.url, group_id))
        if copy is None or copy.rank >= route.copies:
            ranks = [(group_id + offset) % route.copies for offset in range(route.copies)]  # other workers choose too
            copy = _Copy(min(ranks, key=lambda rank: self._calls_of_copy[route.url, rank]))
        failover.copy = self._copies[route.url, group_id] = copy
        return copy.rank

    async def _post(self, route: Route, path: str, request: dict[str, Any], failover: Failover) -> bytes:
        request = {**request, "model": route.model}
        if self._lineage:
            # Salting by version keeps a call from reading what older weights left in the prefix cache.
            request |= {"cache_salt": weights_label(self._lineage, route.version), "return_weight_versions": True}
            if has_images(request.get("messages", ())):
                request["messages"] = salted(request["messages"], request["cache_salt"])
        rank = self._choose_copy(route, failover)
        headers = b"" if rank is None else b"X-data-parallel-rank: %d\r\n" % rank
        with anyio.CancelScope() as scope:
            self._calls[route.url].add(scope)
            self._calls_of_copy[route.url, rank] += 1
            try:
                request = await self._context.fit(route.url, request)
                status, content = await self._connections.post(route.url + path, msgspec.json.encode(request), headers)
                if status == 200:
                    return content
                raise await self._refusal(route, request, status, error_message(content))
            except TransportError as error:
                self._report(ServerFailed(route.url, f"a call failed ({error})", overloaded=False))
                raise _AttemptError(f"gave no reply ({error})", counts=not isinstance(error, ConnectError)) from None
            finally:
                self._calls[route.url].discard(scope)
                self._calls_of_copy[route.url, rank] -= 1
        raise _AttemptError("became unhealthy while it ran the call")

    async def _refusal(self, route: Route, request: dict[str, Any], status: int, message: str) -> Exception:
        if status == 400 and any(phrase in message.lower() for phrase in _TOO_LONG):
            return await self._context.explain(route.url, request, message)
        if status == 413:
            return PromptTooLongError(message)
        cause = f"answered HTTP {status}: {message}"
        if status in _OVERLOADED:
            self._report(ServerFailed(route.url, f"it is overloaded (HTTP {status})", overloaded=True))
            return _AttemptError(cause, counts=False)
        return _AttemptError(cause) if status >= 500 else CallError(f"{route.url} {cause}")

    def _accept(self, route: Route, content: bytes, job: RunRollout) -> Served:
        try:
            completion = msgspec.json.decode(content, type=Completion)
        except msgspec.DecodeError as error:
            raise CallError(f"{route.url} gave a reply that is not an OpenAI completion: {error}") from None
        choice = completion.choices[0]
        if choice.logprobs:
            choice.logprobs.compact()
        if choice.finish_reason in ("abort", "error"):
            raise self._complaint(route, f'ended a call with finish_reason "{choice.finish_reason}"')
        if not (self._lineage and choice.weight_versions):
            return Served(completion, route.version, max(route.newest, self._newest[route.url]))
        found = [label_version(span.version, self._lineage) for span in choice.weight_versions]
        versions = [version for version in found if version is not None and version >= route.version]
        if len(versions) < len(found) or (job.max_version is not None and max(versions) > job.max_version):
            raise self._complaint(route, "answered from other weights than it was given")  # as after a restart
        # The route's version, not the first token's: the prompt may have been computed before an update landed.
        return Served(completion, route.version, max(versions))

    def _complaint(self, route: Route, cause: str) -> _AttemptError:
        self._report(ServerFailed(route.url, f"it {cause}", overloaded=False))
        return _AttemptError(cause)
