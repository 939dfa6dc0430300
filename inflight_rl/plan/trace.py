"""What happened in a simulation, and the figures that sum it up."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from inflight_rl.plan.scenario import GroupCost, Scenario, mean_shares
from orchestrator.scheduling.core.events import Ticket

_BUSY = 0.9  # a resource that is in use this share of the time is the limit, whatever queues behind it


@dataclass(slots=True)
class GroupTrace:
    ticket: Ticket
    cost: GroupCost
    started_s: list[float] = field(default_factory=list)  # for each rollout that started
    versions: list[int] = field(default_factory=list)  # being served at those times
    ended_s: dict[int, float] = field(default_factory=dict)
    step: int | None = None
    discarded: bool = False

    def discard(self, now_s: float) -> None:
        self.discarded = True
        self.ended_s = dict.fromkeys(range(len(self.started_s)), now_s) | self.ended_s

    @property
    def durations_s(self) -> list[float]:
        return [end_s - self.started_s[index] for index, end_s in self.ended_s.items()]

    @property
    def length_s(self) -> float:
        """Of its mean rollout, had each run alone and to its end."""
        return fmean(self.cost.generation_s) + fmean(self.cost.other_s)


@dataclass
class Trace:
    groups: dict[int, GroupTrace] = field(default_factory=dict)
    published_s: list[float] = field(default_factory=list)  # for each version from 1
    training_s: float = 0
    generation_s: float = 0  # all the servers' work, in seconds of a rollout that runs alone


@dataclass(frozen=True)
class Prediction:
    seconds_per_step: float
    wasted: float
    mix_error: float
    length_bias: float
    mean_staleness: float
    slot_use: float
    limits: dict[str, float]  # for each, the seconds a step that it alone would allow
    cycles_s: list[float]  # for each step: its slowest group, its training, and the way of its weights to the servers

    @property
    def limit(self) -> str:
        """The one that binds."""
        # Slots fill up and rollouts grow slow behind any of these, so they are asked first.
        for name in ("trainer", "servers", "env_limit"):
            if self.limits.get(name, 0) >= _BUSY * self.seconds_per_step:
                return name
        return max(self.limits, key=self.limits.__getitem__)


def summarize(scenario: Scenario, trace: Trace) -> Prediction:
    opened = [group for group in trace.groups.values() if group.ticket.evaluation is None]
    trained = [(group.step, group) for group in opened if group.step]
    shares = mean_shares([env.config for env in scenario.envs], scenario.steps)
    mix_errors, biases = [], []
    for env, share in zip(scenario.envs, shares, strict=True):
        own = [group for group in opened if group.ticket.env == env.name]
        lengths_s = [group.length_s for group in own if group.step]
        mix_errors.append(abs(len(lengths_s) / len(trained) - share))
        if any(lengths_s):
            biases.append(fmean(lengths_s) / fmean(group.length_s for group in own) - 1)

    handover_s = trace.training_s / scenario.steps + scenario.write_s + scenario.reload_s
    cycles_s = [handover_s] * scenario.steps
    for step, group in trained:
        cycles_s[step - 1] = max(cycles_s[step - 1], max(group.durations_s) + group.cost.score_s + handover_s)
    limits = _limits(scenario, trace, cycles_s)
    busy_s = limits["slots"] * scenario.config.slots * scenario.steps
    return Prediction(
        seconds_per_step=(trace.published_s[-1] - opened[0].started_s[0]) / scenario.steps,
        wasted=sum(sum(group.durations_s) for group in opened if group.discarded) / busy_s,
        mix_error=max(mix_errors),
        length_bias=min(biases, default=0),
        mean_staleness=fmean(step - 1 - version for step, group in trained for version in group.versions),
        slot_use=busy_s / scenario.config.slots / trace.published_s[-1],
        limits=limits,
        cycles_s=cycles_s,
    )


def staleness_limit_s(cycles_s: list[float], max_staleness: int) -> float:
    """Seconds a step if only the bound held steps up: each step's cycle starts `max_staleness` + 1 versions back."""
    served_s = [0.0]
    for step, cycle_s in enumerate(cycles_s, 1):
        served_s.append(max(served_s[-1], served_s[max(step - 1 - max_staleness, 0)] + cycle_s))
    return served_s[-1] / len(cycles_s)


def _limits(scenario: Scenario, trace: Trace, cycles_s: list[float]) -> dict[str, float]:
    slot_s, rollouts = defaultdict[str, float](float), Counter[str]()
    for group in trace.groups.values():
        slot_s[group.ticket.env] += sum(group.durations_s)
        rollouts[group.ticket.env] += len(group.started_s)
    steps = scenario.steps
    limits = {
        "slots": sum(slot_s.values()) / scenario.config.slots / steps,
        "trainer": trace.training_s / steps,
        "staleness": staleness_limit_s(cycles_s, scenario.config.max_staleness),
    }
    if scenario.saturates_at:
        limits["servers"] = trace.generation_s / scenario.saturates_at / steps + scenario.reload_s
    for env in scenario.envs:
        cap, rate = env.config.max_inflight_rollouts, env.config.max_rollouts_per_s
        if cap or rate:
            needed_s = max(slot_s[env.name] / (cap or math.inf), rollouts[env.name] / (rate or math.inf))
            limits["env_limit"] = max(limits.get("env_limit", 0), needed_s / steps)
    return limits
