"""Which of the run's servers this host reaches. A group stays on its worker, so one that it can't would hold it up."""

from collections.abc import Callable
from contextlib import suppress

import anyio
from loguru import logger

from contracts.config import Config
from contracts.joining.link import LinkError
from inflight_common.http import Connections, TransportError
from inflight_common.runtime import clock
from orchestrator.protocol.messages import SetRoutes

_INTERVAL_S = 2


class Reach:
    def __init__(self) -> None:
        self._pass_on: Callable[[SetRoutes], None] = lambda routes: None
        self.needs: dict[int, tuple[int, int | None]] = {}  # by open group, its least and greatest version
        self._given = SetRoutes([], [])
        self._unreached: set[str] = set()

    def lead_to(self, pass_on: Callable[[SetRoutes], None]) -> None:
        """It gets the routes that this host reaches."""
        self._pass_on = pass_on
        self.set_routes(self._given)

    def set_routes(self, routes: SetRoutes) -> None:
        self._given = routes
        self._pass_on(SetRoutes([route for route in routes.routes if route.url not in self._unreached], routes.lost))

    async def until_of_use(self, client: Connections, config: Config) -> None:
        """The run's own deadlines, or its end, end this wait."""
        while not await self._check(client, config):
            await anyio.sleep(_INTERVAL_S)

    async def watch(self, client: Connections, config: Config) -> None:
        """Raises once this host is of no use, and the orchestrator has had time to find a server that is down."""
        useful_at = clock.now()
        while clock.now() - useful_at < config.cluster.link_timeout_s + config.inference.health_timeout_s:
            await anyio.sleep(_INTERVAL_S)
            useful_at = clock.now() if await self._check(client, config) else useful_at
        raise LinkError("this host can't reach the servers that its groups need")

    async def _check(self, client: Connections, config: Config) -> bool:
        unreached = {route.url for route in self._given.routes}

        async def check(url: str) -> None:
            with anyio.move_on_after(config.inference.health_timeout_s), suppress(TransportError):
                await client.request("GET", url.removesuffix("/v1") + "/health")
                unreached.remove(url)

        async with anyio.create_task_group() as tasks:
            for url in list(unreached):
                tasks.start_soon(check, url)
        lost, self._unreached = sorted(unreached - self._unreached), unreached
        for url in lost:
            logger.warning("this host can't reach the server {}. Open its port, or set its inference.host.", url)
        self.set_routes(SetRoutes(self._given.routes, lost))
        versions = {(0, None), *self.needs.values()}
        needed = [[route for route in self._given.routes if route.serves(*each)] for each in versions]
        return all(any(route.url not in unreached for route in each) for each in needed if each)
