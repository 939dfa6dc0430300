"""Retries a rollout that timed out with the replies that it got, to find out whether they were the cause.

Sampling new ones would drop from training whatever leads to a timeout, and nothing would ever push against it.
"""

from collections import defaultdict
from typing import Any

import msgspec

from orchestrator.worker.calls.routing import Failover, Router, Served

Replies = dict[int, list[bytes]]  # by their request's hash. Encoded, since lists of ids take ten times the room.


class ReplyCache:
    """Stands between a rollout and the servers. A request that the `earlier` attempt made too gets the same reply."""

    def __init__(self, router: Router, earlier: Replies | None) -> None:
        self.replies: Replies = defaultdict(list)
        self._router = router
        self._earlier = earlier or {}

    async def call(self, path: str, request: dict[str, Any], failover: Failover) -> Served:
        key = hash(msgspec.json.encode(request))
        if unused := self._earlier.get(key):
            served = msgspec.msgpack.decode(unused.pop(0), type=Served)
        else:
            served = await self._router.call(path, request, failover)
        self.replies[key].append(msgspec.msgpack.encode(served))
        return served

    async def count(self, request: dict[str, Any], failover: Failover) -> int | None:
        return await self._router.count(request, failover)
