"""Just in time: how many steps ahead each lane has to work, learnt from the recent past.

From the moment a version is served, the groups opened on it need some time to get slots, to run and be scored, and to
be trained into the next version that is served. A lane that works L steps ahead keeps up with the run as long as L
steps last longer than that. So it works just that far ahead, with a margin, and further only makes its groups staler.

If the estimate is too low the lane slows the steps to exactly its own speed, and the margin then raises it. It affects
only when groups open: no guarantee rests on it, and it is learnt anew after a restart.
"""

import math
from collections import deque
from dataclasses import dataclass

from orchestrator.scheduling.core.journal import Place
from orchestrator.scheduling.core.slots import Slots

_MARGIN = 1.25
_DOUBT = 4  # the slowest of only n groups says little about the next, so the margin grows by this over n
_LATENCY_MEMORY = 128  # groups


@dataclass(frozen=True, slots=True)
class _Reading:
    """Running totals at the moment a version was served."""

    version: int
    time_s: float
    turnaround_s: float  # from when the trainer could begin the step
    load_s: dict[str, float]  # for each lane, the time that the tightest limit on its rollouts has needed so far


class Pace:
    def __init__(self, lanes: list[str], max_staleness: int, slots: Slots) -> None:
        self._window = max_staleness + 1
        self._slots = slots
        self._readings = deque[_Reading](maxlen=3 * self._window + 4)
        self._trainable_s: dict[int, float] = {}  # by step
        self._first_opened_s: dict[str, dict[int, float]] = {name: {} for name in lanes}  # by place, oldest first
        self._latencies_s = {name: deque[float](maxlen=_LATENCY_MEMORY) for name in lanes}
        self.steps_ahead = dict.fromkeys(lanes, self._window)
        self._lead_steps = dict.fromkeys(lanes, 0.0)

    def urgency(self, place: Place) -> float:
        """When its group should open, in steps. The lowest gets the next free slot."""
        return place.step - self._lead_steps[place.env]

    def opened(self, place: Place, now_s: float) -> None:
        self._first_opened_s[place.env].setdefault(place.key, now_s)  # the wait for replacements counts too

    def closed(self, place: Place, now_s: float) -> None:
        if (since_s := self._first_opened_s[place.env].pop(place.key, None)) is not None:
            self._latencies_s[place.env].append(now_s - since_s)

    def sealed(self, step: int, now_s: float) -> None:
        self._trainable_s[step] = now_s

    def published(self, version: int, now_s: float) -> None:
        if version + 1 in self._trainable_s:
            self._trainable_s[version + 1] = now_s

    def served(self, version: int, now_s: float) -> None:
        since_s = self._trainable_s.get(version)
        self._trainable_s = {step: time_s for step, time_s in self._trainable_s.items() if step > version}
        if since_s is None:
            return
        self._readings.append(_Reading(version, now_s, now_s - since_s, self._loads_s(now_s)))
        first, last = self._readings[0], self._readings[-1]
        if first is last or (step_s := self._step_s()) <= 0:
            return
        turnaround_s = sum(reading.turnaround_s for reading in self._readings) / len(self._readings)
        for name, latencies_s in self._latencies_s.items():
            unfinished_s = now_s - next(iter(self._first_opened_s[name].values()), now_s)
            latency_s = max([unfinished_s, *latencies_s])
            self._lead_steps[name] = latency_s / step_s
            if latencies_s:
                queueing_s = (last.load_s[name] - first.load_s[name]) / (last.version - first.version)
                needed_s = (_MARGIN + _DOUBT / len(latencies_s)) * (queueing_s + latency_s) + turnaround_s
                self.steps_ahead[name] = max(1, math.ceil(min(needed_s / step_s, self._window)))

    def _step_s(self) -> float:
        """The pace of the fastest recent stretch. Steps come in bursts of up to a window, so a stretch is that long."""
        readings = list(self._readings)
        span = min(self._window, len(readings) - 1)
        return min(
            (end.time_s - start.time_s) / (end.version - start.version)
            for start, end in zip(readings, readings[span:], strict=False)
        )

    def _loads_s(self, now_s: float) -> dict[str, float]:
        gates = self._slots.gates
        shared_s = sum(gate.slot_seconds(now_s) for gate in gates.values()) / self._slots.count
        return {
            name: max(shared_s, gate.slot_seconds(now_s) / gate.cap, gate.started * gate.interval_s)
            for name, gate in gates.items()
        }
