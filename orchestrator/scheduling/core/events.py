"""The scheduler's language: events go in, decisions come out."""

from dataclasses import dataclass, field

from msgspec import Struct

from contracts.config.scheduling import LaneConfig


class Ticket(Struct, frozen=True):
    """An open group: all that a driver needs to run its rollouts."""

    group_id: int  # negative in an evaluation
    env: str
    example: int  # position among the environment's training examples, or its held-out ones
    size: int
    version: int  # its calls go only to servers at or above this
    evaluation: int | None = None  # the version being evaluated; None for training
    retried: bool = False  # its example failed before and others have worked since, so a failure says little of them


# Events. One that names a group which is no longer open is ignored.


@dataclass(frozen=True, slots=True)
class Tick:
    """Nothing happened but time: the start, or a `WakeAt` that came due."""


@dataclass(frozen=True, slots=True)
class VersionServed:
    """New groups can run on this version."""

    version: int


@dataclass(frozen=True, slots=True)
class VersionPublished:
    """The trainer has finished this step."""

    version: int


@dataclass(frozen=True, slots=True)
class RolloutEnded:
    group_id: int
    index: int


@dataclass(frozen=True, slots=True)
class RolloutsFailed:
    """These rollouts, running or ended, are no good. Any scoring of their group is over."""

    group_id: int
    indices: tuple[int, ...]
    charged: bool = True  # false for the bystanders of a crash, which run again for free
    final: bool = False  # give the group up, whatever retries are left


@dataclass(frozen=True, slots=True)
class ExampleUnusable:
    """No retry can help, as with a prompt longer than the context. It is left out until the config changes."""

    group_id: int
    lasting: bool = True  # if not, the cause may lie outside the config, so the next start tries it again


@dataclass(frozen=True, slots=True)
class GroupScored:
    group_id: int
    rewards: tuple[float, ...]
    tokens: int
    teaches: bool = False  # even if its rewards are all equal


@dataclass(frozen=True, slots=True)
class EvalRequested:
    """Run a group on each of an environment's first `examples` held-out examples, ahead of all training."""

    version: int
    env: str
    examples: int
    size: int
    limits: LaneConfig | None = None  # the caps of an environment that is not trained on


@dataclass(frozen=True, slots=True)
class LaneSetAside:
    """Train on no more of an environment until a restart. Its scored groups still train, and no example is lost."""

    env: str


Event = (
    Tick
    | VersionServed
    | VersionPublished
    | RolloutEnded
    | RolloutsFailed
    | ExampleUnusable
    | GroupScored
    | EvalRequested
    | LaneSetAside
)


# Decisions. A driver carries them out in order.


@dataclass(frozen=True, slots=True)
class StartRollout:
    ticket: Ticket
    index: int


@dataclass(frozen=True, slots=True)
class ScoreGroup:
    """All of the group's rollouts have ended."""

    ticket: Ticket


@dataclass(frozen=True, slots=True)
class DiscardGroup:
    """Cancel whatever of the group still runs, and forget it. Its slots are already counted as free."""

    ticket: Ticket
    reason: str  # "failed", "unusable", "constant" or "evicted"


@dataclass(frozen=True, slots=True)
class Record:
    """Append this to the journal. After a restart, `journal.merge` makes the scheduler's `stored` of the entries."""

    entry: bytes


@dataclass(frozen=True, slots=True)
class WriteChunk:
    step: int
    index: int
    group_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SealStep:
    step: int
    chunks: int
    ends_data: bool = False  # `max_epochs` ran out: no step follows
    position: bytes = field(default=b"", compare=False, repr=False)  # the snapshot as the step was sealed


@dataclass(frozen=True, slots=True)
class WakeAt:
    """Send a `Tick` at this time, unless a later `WakeAt` replaces it."""

    time_s: float


@dataclass(frozen=True, slots=True)
class Warn:
    message: str


Decision = StartRollout | ScoreGroup | DiscardGroup | Record | WriteChunk | SealStep | WakeAt | Warn
