"""The orchestrator's state at this moment, for the live view. Metrics come only once a step."""

import anyio
import msgspec

from contracts import doing
from contracts.secrets import redact
from orchestrator.reporting.meter import held_back
from orchestrator.scheduling import Scheduler
from orchestrator.servers.fleet import Fleet

_INTERVAL_S = 0.5


class ServerPulse(msgspec.Struct):
    url: str
    version: int | None
    loading: int | None
    rollouts: int
    trouble: str | None  # why it takes no calls


class Pulse(msgspec.Struct):
    sealed: int
    published: int
    inflight: int
    evaluating: int | None  # of those in flight, while an evaluation runs
    held_back: bool  # an evaluation keeps every server from the newest weights
    servers: list[ServerPulse]


async def keep_pulse(scheduler: Scheduler, fleet: Fleet) -> None:
    while True:
        servers = [
            ServerPulse(s.url, s.version, s.loading, s.rollouts, None if s.route else redact(s.trouble))
            for s in fleet.servers.values()
        ]
        evaluating = None
        if doing.current().what.startswith("evaluating"):
            evaluating = scheduler.inflight - sum(env["rollouts_inflight"] for env in scheduler.gauges().values())
        pulse = Pulse(scheduler.sealed_step, fleet.published, scheduler.inflight, evaluating, held_back(fleet), servers)
        doing.show(msgspec.to_builtins(pulse))
        await anyio.sleep(_INTERVAL_S)
