"""Checks that a server's live weights change whenever the published ones do.

Log-probabilities can't show that in bfloat16 at a low learning rate, where rounding is larger than what was learned.
A server's tensors are fused and sharded, so its checksums are compared with its own earlier ones, not with the files'.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from loguru import logger

from inflight_common.errors import RunError
from inflight_common.runtime import clock

_FREE_S = 0.05  # a check that takes no longer is never skipped


class _Seen(NamedTuple):
    version: int
    published: Mapping[str, str]
    live: Mapping[str, str]


class LiveWeightsCheck:
    """One server's checksums over time."""

    def __init__(self, url: str, share: float) -> None:
        self._url, self._share = url, share
        self._seen: _Seen | None = None
        self._has_changed = False
        self._can_tell = True
        self._due = 0.0

    def forget(self) -> None:
        """The server may have been restarted."""
        self._seen, self._due, self._has_changed = None, 0.0, False

    async def check(
        self, version: int, published: Mapping[str, str], ask: Callable[[], Awaitable[Mapping[str, str] | None]]
    ) -> None:
        """`published` has the checksum of each file of tensors. `ask` gets the live ones, if the server can tell."""
        seen, started = self._seen, clock.now()
        if not (published and self._can_tell) or started < self._due or (seen and seen.published == published):
            return
        if not (live := await ask()):
            self._can_tell = False
            logger.warning(
                "{} can't show that updates change its weights, so a dead weight sync may go unnoticed at a low "
                "learning rate. Start it with `inference CONFIG`, or give vLLM the extension that docs/inference.md "
                "describes.",
                self._url,
            )
            return
        # With another number of trainer ranks, the same weights lie in other files.
        if seen and seen.published.keys() == published.keys():
            self._compare(seen, version, live)
            self._has_changed = True
        self._seen = _Seen(version, published, live)
        # Hashing a large model holds up the server for many seconds.
        if self._has_changed and (cost_s := clock.now() - started) > _FREE_S:
            self._due = started + cost_s / self._share

    def _compare(self, seen: _Seen, version: int, live: Mapping[str, str]) -> None:
        if live == seen.live:
            finding = "its live weights are the same to the last bit"
        elif _distinct_copies(live) > _distinct_copies(seen.live):
            finding = "its data-parallel copies of the model are no longer alike"
        else:
            return
        raise RunError(
            f"the weight sync is dead: {self._url} reports that it loaded version {version}, whose files differ from "
            f"those of version {seen.version}, but {finding}. Check that it sees this run folder under the same "
            "path, and read its log."
        )


def _distinct_copies(live: Mapping[str, str]) -> int:
    """Names begin with their copy, as in dp1:pp0:pcp0:tp0:NAME. Copies that divide experts differ from the start."""
    copies: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for key, digest in live.items():
        copy, _, name = key.partition(":")
        copies[copy].add((name, digest))
    return len(set(map(frozenset, copies.values())))
