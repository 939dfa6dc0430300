"""How this process is doing. Its listing in the run folder repeats it for others to read."""

from typing import Literal

from inflight_common.runtime import clock

State = Literal["starting", "running", "stopping", "finished", "restarting", "silent"]

_WAIT_ENDED_S = 2.0  # a wait that nobody has looked at for this long is over


class Vitals:
    def __init__(self) -> None:
        self.state: State = "starting"
        self.beats = 0
        self.step: int | None = None  # the one that a rank is at
        self._waits: dict[str, tuple[float, float]] = {}  # when each began, and was last looked at

    def running(self) -> None:
        if self.state == "starting":
            self.state = "running"

    def beat(self) -> None:
        """For a main loop to call at each turn. From the first call on, a loop that hangs ends the heartbeat."""
        self.beats += 1

    def note_wait(self, what: str, since: float) -> None:
        now = clock.now()
        if what not in self._waits:
            self._waits = {name: times for name, times in self._waits.copy().items() if now - times[1] < _WAIT_ENDED_S}
        self._waits[what] = (since, now)

    def end_wait(self, what: str) -> None:
        self._waits.pop(what, None)

    def waiting(self) -> dict[str, float]:
        """What is awaited now, and for how many seconds so far."""
        now, waits = clock.now(), self._waits.copy()
        return {what: round(now - since, 1) for what, (since, seen) in waits.items() if now - seen < _WAIT_ENDED_S}


vitals = Vitals()
