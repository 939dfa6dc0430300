"""The orchestrator's state at this moment, for the live view. Metrics come only once a step."""

import anyio
import msgspec

from contracts.runtime import doing
from contracts.secrets import redact
from orchestrator.reporting.meter import held_back
from orchestrator.scheduling import Scheduler
from orchestrator.servers.fleet import Fleet

_INTERVAL_S = 0.5


class ServerMoment(msgspec.Struct):
    url: str
    version: int | None
    loading: int | None
    rollouts: int
    trouble: str | None  # why it takes no calls


class Moment(msgspec.Struct):
    sealed: int
    published: int
    inflight: int
    evaluating: int | None  # of those in flight, while an evaluation runs
    held_back: bool  # an evaluation keeps every server from the newest weights
    servers: list[ServerMoment]


async def show_moments(scheduler: Scheduler, fleet: Fleet) -> None:
    while True:
        servers = [
            ServerMoment(s.url, s.version, s.loading, s.rollouts, None if s.route else redact(s.trouble))
            for s in fleet.servers.values()
        ]
        evaluating = None
        if doing.current().what.startswith("evaluating"):
            evaluating = scheduler.inflight - sum(env["rollouts_inflight"] for env in scheduler.gauges().values())
        moment = Moment(
            scheduler.sealed_step, fleet.published, scheduler.inflight, evaluating, held_back(fleet), servers
        )
        doing.show(msgspec.to_builtins(moment))
        await anyio.sleep(_INTERVAL_S)
