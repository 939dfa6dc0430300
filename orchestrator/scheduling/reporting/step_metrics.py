"""A step's metrics that are measured while its batch is collected: counts, rates, and where the slots' time went."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import anyio

from contracts.records import Rollout
from inflight_common.runtime import clock
from inflight_common.secrets import redact
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.servers.fleet import Fleet

_LAG_INTERVAL_S = 0.2
_LEAST_BOOKED_S = 0.001  # the events of one batch of reports share a booking
_MAX_LAG_SAMPLES = 100_000
_CAUSE_CHARACTERS = 300
_COUNTED = (
    "rollouts_scored",
    "failures",
    "timeouts",
    "timeout_penalties",
    "scoring_retries",
    "outage_retries",
    "skipped",
    "replaced",
    "filtered",
    "evictions",
    "worker_restarts",
)
_GAUGES = ("rollouts_inflight", "rollouts_waiting", "groups_scoring", "groups_ready")


class StepMetrics:
    def __init__(self, scheduler: Scheduler, fleet: Fleet, slots: int) -> None:
        self._scheduler = scheduler
        self._fleet = fleet
        self._slots = slots
        self._booked_until = clock.now()
        self._held_back = False
        self._set_aside: set[str] = set()
        self._reset()

    def count(self, env: str, what: str, amount: int = 1) -> None:
        self._counts[env][what] += amount

    def note_failure(self, env: str, cause: str) -> None:
        self._last_failures[env] = cause

    def note_set_aside(self, env: str) -> None:
        self._set_aside.add(env)

    def note_scored(self, env: str, rollouts: Sequence[Rollout]) -> None:
        self._counts[env]["rollouts_scored"] += len(rollouts)
        self._counts[env]["tokens"] += sum(rollout.completion_tokens for rollout in rollouts)
        self._server_s[env] += sum(rollout.generation_s for rollout in rollouts)
        self._rollout_s[env] += sum(rollout.duration_s for rollout in rollouts)

    def advance(self, now_s: float) -> None:
        """Book the time since the last call. Call it just before the scheduler's state changes."""
        if (elapsed_s := now_s - self._booked_until) < _LEAST_BOOKED_S:
            return
        self._booked_until = now_s
        busy = self._scheduler.inflight
        self._slot_s["busy"] += elapsed_s * busy
        if busy < self._slots:
            self._slot_s[self._idle_reason()] += elapsed_s * (self._slots - busy)

    def note_idle(self, slot_s: float) -> None:
        """Slots that were booked as busy had been free for this long, since their worker was in no hurry to say so."""
        if slot_s >= _LEAST_BOOKED_S:
            self.advance(clock.now())
            slot_s = min(slot_s, self._slot_s["busy"])
            self._slot_s["busy"] -= slot_s
            self._slot_s[self._idle_reason()] += slot_s

    def collecting(self) -> dict[str, dict[str, int]]:
        """Each environment's counts for the step that is not yet sealed."""
        return {env: dict(counts) for env, counts in self._counts.items()}

    def close_step(self) -> dict[str, Any]:
        step_s = max(self._booked_until - self._started, 1e-9)
        envs: dict[str, dict[str, Any]] = {}
        for name, gauges in self._scheduler.gauges().items():
            counts = self._counts[name]
            envs[name] = {**gauges, **{key: counts[key] for key in _COUNTED}, "tokens_per_s": counts["tokens"] / step_s}
            envs[name]["slot_use"] = self._rollout_s[name] / (step_s * self._slots)
            envs[name]["server_wait_share"] = _share(self._server_s[name], self._rollout_s[name])
            envs[name]["set_aside"] = int(name in self._set_aside)
            if name in self._last_failures:
                envs[name]["last_failure"] = redact(self._last_failures[name])[:_CAUSE_CHARACTERS]
        for name, figures in self._scheduler.course_figures().items():
            envs[name] |= figures
        shares = {reason: seconds / (step_s * self._slots) for reason, seconds in self._slot_s.items()}
        lags = sorted(self._lags_s) or [0.0]
        servers = self._fleet.servers.values()
        late = [server for server in servers if server.lagging and self._fleet.ahead_of(server)]
        row = {
            **{key: sum(env[key] for env in envs.values()) for key in (*_COUNTED, *_GAUGES, "tokens_per_s")},
            "step_s": step_s,
            "slot_use": shares.pop("busy", 0.0),
            "slots_idle": shares,
            "server_wait_share": _share(sum(self._server_s.values()), sum(self._rollout_s.values())),
            "loop_lag_p99_s": lags[len(lags) * 99 // 100],
            "loop_lag_max_s": lags[-1],
            "servers": len(self._fleet.routes),
            "reload_s": max((s.reload_s for s in servers if s.reload_s is not None and s not in late), default=None),
            "probe_gap": max((s.probe_gap for s in servers if s.probe_gap is not None), default=None),
            "env": envs,
        }
        self._reset()
        return row

    async def watch_loop(self) -> None:
        while True:
            due = time.monotonic() + _LAG_INTERVAL_S
            await anyio.sleep(_LAG_INTERVAL_S)
            self._held_back = self._fleet.held_back
            if len(self._lags_s) < _MAX_LAG_SAMPLES:
                self._lags_s.append(max(0.0, time.monotonic() - due))

    def _idle_reason(self) -> str:
        reason = self._scheduler.idle_reason or "start"
        if self._held_back and reason in ("staleness", "just_in_time"):
            reason = "evaluation"
        return reason if self._fleet.routes else "start"

    def _reset(self) -> None:
        self._started = self._booked_until
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._last_failures: dict[str, str] = {}
        self._slot_s: dict[str, float] = defaultdict(float)
        self._server_s: dict[str, float] = defaultdict(float)
        self._rollout_s: dict[str, float] = defaultdict(float)
        self._lags_s: list[float] = []


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
