"""What the servers should serve, and what they do. State only: each server's `ServerSync` does the talking."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from contracts.records import Route
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.protocol.messages import ServerFailed, SetRoutes

_HELD_SHARE = 4  # one server in this many is held for an evaluation


@dataclass(eq=False)
class Server:
    url: str
    model: str = ""
    copies: int = 1
    max_model_len: int | None = None
    version: int | None = None  # None while we can't vouch for its weights
    loading: int | None = None
    complaint: ServerFailed | None = None  # from a worker: it gets no new calls until it has been checked
    trouble: str = "it has not answered yet"
    reload_s: float | None = None
    probe_gap: float | None = None
    rollouts: int = 0  # in flight, that were sent its way
    joined: bool = False
    lagging: bool = False  # new groups don't wait for it to reach a version
    draining: bool = False
    wakeup: Wakeup = field(default_factory=Wakeup)

    @property
    def route(self) -> Route | None:
        if self.version is None or self.complaint or self.draining:
            return None
        return Route(self.url, self.model, self.version, max(self.version, self.loading or 0), self.copies)


class Fleet:
    def __init__(self, urls: Sequence[str], published: int, send_routes: Callable[[SetRoutes], None]) -> None:
        self.servers = {url: Server(url) for url in urls}
        self.published = published
        self.changed = Wakeup()
        self.routes: list[Route] = []
        self._send_routes = send_routes
        self._any_joined = False
        self._held: int | None = None
        self._ceiling: int | None = None

    def add(self, url: str) -> Server:
        self._any_joined = True
        self.servers[url] = Server(url, joined=True, lagging=True)
        return self.servers[url]

    def remove(self, server: Server) -> None:
        del self.servers[server.url]
        self.announce(lost=server)

    def publish(self, version: int) -> None:
        self.published = version
        self._retarget()

    def hold(self, version: int | None, ceiling: int | None) -> None:
        """Stop some servers at `version`, and the others at `ceiling`, so that evaluations can't fall ever behind."""
        self._held, self._ceiling = version, ceiling
        self._retarget()

    def target(self, server: Server) -> int:
        """The version that a server should serve now. Versions in between are never loaded."""
        if server.draining and server.version is not None:  # its last calls may be an evaluation's
            return server.loading or server.version
        limit = self._held if server in self._holders(server) else self._ceiling
        return self.published if limit is None else min(self.published, limit)

    @property
    def held_back(self) -> bool:
        """Whether an evaluation keeps every server from the newest weights."""
        return max(map(self.target, self.servers.values()), default=self.published) < self.published

    def served(self) -> int | None:
        """The version that new groups open at: the newest that every server has reached which is neither held back nor
        lagging. If all are lagging, the newest that any has."""
        working = self._working()
        newest = max((self.target(server) for server in working), default=0)
        current = [server for server in working if self.target(server) == newest]
        leading = max((server.version or 0 for server in current), default=None)
        return min((server.version or 0 for server in current if not server.lagging), default=leading)

    def ahead_of(self, server: Server) -> list[Server]:
        """Those that have reached a version which it is yet to."""
        target = self.target(server)
        return [each for each in self._working() if (server.version or 0) < (each.version or 0) <= target]

    def spare_version(self) -> int | None:
        """That of the least loaded server, if it is lagging. A group that opens there could use it."""
        if not self._any_joined:
            return None
        least = min((self.servers[route.url] for route in self.routes), key=lambda each: each.rollouts, default=None)
        return least.version if least and least.lagging else None

    def needed_versions(self) -> set[int]:
        servers = self.servers.values()
        return {v for s in servers for v in (s.version, s.loading, self.target(s)) if v is not None}

    def choose(self, usual: str | None, slack: int, min_version: int, max_version: int | None) -> Server | None:
        """The least loaded server, or the group's `usual` one, for its prefix cache, unless that is overfull."""
        fitting = [self.servers[route.url] for route in self.routes if route.serves(min_version, max_version)]
        least = min(fitting, key=lambda server: server.rollouts, default=None)
        if least and (known := self.servers.get(usual or "")) and known in fitting:
            excess = known.rollouts - least.rollouts
            if excess < max(slack, least.rollouts // 4):
                return known
        return least

    def complain(self, complaint: ServerFailed) -> None:
        if (server := self.servers.get(complaint.url)) and server.route:
            server.complaint = complaint
            self.announce()

    def announce(self, lost: Server | None = None) -> None:
        """Call after any change to a server."""
        self.routes = [route for server in self.servers.values() if (route := server.route)]
        self._send_routes(SetRoutes(self.routes, [lost.url] if lost else []))
        self._retarget()

    def _working(self, also: Server | None = None) -> list[Server]:
        return [
            each for each in self.servers.values() if (each.version is not None or each is also) and not each.draining
        ]

    def _holders(self, joining: Server) -> list[Server]:
        if self._held is None:
            return []
        held = self._held
        working = self._working(also=joining)
        # Those still at or below the version come first: any other would have to go back.
        working.sort(key=lambda server: (max(server.version or 0, server.loading or 0) > held, server.lagging))
        return working[: max(1, len(working) // _HELD_SHARE)]

    def _retarget(self) -> None:
        self.changed.notify()
        for server in self.servers.values():
            server.wakeup.notify()
