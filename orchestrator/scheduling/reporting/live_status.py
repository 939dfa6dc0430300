"""The orchestrator's state at this moment, for the live view. Metrics come only once a step."""

from collections.abc import Callable, Iterable

import anyio
import msgspec

from inflight_common.runtime import doing
from inflight_common.secrets import redact
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.outages import Outage
from orchestrator.scheduling.reporting.step_metrics import StepMetrics
from orchestrator.scheduling.servers.fleet import Fleet

_INTERVAL_S = 0.5


class ServerStatus(msgspec.Struct):
    url: str
    version: int | None
    loading: int | None
    trouble: str | None  # why it takes no calls


class LiveStatus(msgspec.Struct):
    sealed: int
    published: int
    inflight: int
    evaluating: int | None  # of those in flight, while an evaluation runs
    held_back: bool  # an evaluation keeps every server from the newest weights
    servers: list[ServerStatus]
    collecting: dict[str, dict[str, int]] = {}  # by environment, the counts of the step that is not yet sealed
    outage: str | None = None  # an environment whose groups wait one out


async def publish_live_status(
    scheduler: Scheduler,
    fleet: Fleet,
    metrics: StepMetrics,
    outages: Iterable[Outage],
    is_evaluating: Callable[[], object],
) -> None:
    while True:
        servers = [
            ServerStatus(s.url, s.version, s.loading, None if s.route else redact(s.trouble))
            for s in fleet.servers.values()
        ]
        evaluating = None
        if is_evaluating():
            evaluating = max(
                0, scheduler.inflight - sum(env["rollouts_inflight"] for env in scheduler.gauges().values())
            )
        steps = scheduler.sealed_step, fleet.published
        status = LiveStatus(*steps, scheduler.inflight, evaluating, fleet.held_back, servers, metrics.collecting())
        status.outage = next((each.env for each in outages if each.began_s is not None), None)
        doing.show(msgspec.to_builtins(status))
        await anyio.sleep(_INTERVAL_S)
