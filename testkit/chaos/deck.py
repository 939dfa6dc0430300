"""Which faults, edits and endings a run meets, and in which order."""

from dataclasses import dataclass, field

from testkit.chaos.project import EDITS

_JOINED = "joined-server joined-worker "
# For each action, its targets in a deck of 100 faults. "freeze" is for good, and "pause" is thawed after a moment.
DECK = {
    "kill": "env " * 8 + "orchestrator " * 14 + "rank trainer inference supervisor all " * 3 + _JOINED + "reaper",
    "term": "env orchestrator " * 4 + _JOINED + "rank trainer inference supervisor all",
    "cut": _JOINED * 2,
    "slow": _JOINED,
    "freeze": "env orchestrator " * 3 + "rank rank trainer inference reaper",
    "pause": "env orchestrator rank inference supervisor all " * 2 + "all all",
    "ctrl-c": "supervisor",
    "ctrl-c-twice": "supervisor",
    "outage": "grader " * 9 + "sandbox " * 3,
}
# "fewer_epochs" is a limit that has been passed, and "more_rows" is "max_epochs" with rows added after the end.
_LIMITS = ["max_steps", "fewer_epochs", "more_rows"]
_FAULTS_AN_ENDING = 25


@dataclass
class Burst:
    """The first fault strikes steady training, and the others land in the recovery.

    With a `limit`, the run is given an end instead, and the faults strike its last steps.
    """

    faults: list[tuple[str, str]]
    edits: list[str] = field(default_factory=list)  # made the next time that the command is not running
    limit: str | None = None


def ends_command(action, role):
    return role in ("supervisor", "all") and action != "pause"


def deal(count, rng, slow_at_once):
    """Faults that cost an import of torch come `slow_at_once` at a time, and edits where a start is due anyway."""
    deck = [(action, role) for action, roles in DECK.items() for role in roles.split()]
    limits = [*_dealt(_LIMITS, count // _FAULTS_AN_ENDING - 1, rng), "max_epochs"]
    damages = _dealt([("damage", "orchestrator"), ("damage", "inference")], len(limits) // 2, rng)
    faults = _dealt(deck, count - len(damages), rng)
    quick = [fault for fault in faults if fault[0] in ("pause", "outage") or fault[1] in ("env", "orchestrator")]
    slow, bursts = [fault for fault in faults if fault not in quick], []

    def ending(limit):
        if damages:
            return Burst(_take(quick, 2) + _take(damages, 1), limit=limit)
        return Burst(_mixed(_take(slow, 1) + _take(quick, 3), rng), limit=limit)

    *endings, last = map(ending, limits)
    while slow or quick:
        first = _take(slow, 1) or _take(quick, 1)
        bursts.append(Burst(first + _mixed(_take(slow, slow_at_once - 1) + _take(quick, rng.randint(0, 4)), rng)))
    bursts = [*_mixed(bursts + endings, rng), last]
    stops = [burst for burst in bursts if burst.limit or any(ends_command(*fault) for fault in burst.faults)]
    for edit in [*EDITS, *rng.choices(EDITS[:3], k=count // 10)]:
        rng.choice(stops).edits.append(edit)
    return bursts


def _dealt(items, count, rng):
    """Each of them once, before any comes again."""
    return [item for _ in range(0, count, len(items)) for item in _mixed(items, rng)][:count]


def _take(faults, count):
    return [faults.pop() for _ in range(min(count, len(faults)))]


def _mixed(items, rng):
    return rng.sample(items, len(items))
