"""The scheduler's language: events go in, decisions come out."""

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
    step: int = 0  # that its place had when it opened, or the version being evaluated
    level: float | None = None  # its example's difficulty, in a run with a curriculum


# Events. One that names a group which is no longer open is ignored.


class Tick(Struct, frozen=True):
    """Nothing happened but time: the start, or a `WakeAt` that came due."""


class VersionServed(Struct, frozen=True):
    """New groups can run on this version."""

    version: int


class OlderVersionSpare(Struct, frozen=True):
    """A server with room is at this version, so groups may open there if they still fit. It decides nothing itself."""

    version: int | None


class VersionPublished(Struct, frozen=True):
    """The trainer has finished this step."""

    version: int


class RolloutEnded(Struct, frozen=True):
    group_id: int
    index: int


class RolloutsFailed(Struct, frozen=True):
    """These rollouts, running or ended, are no good. Any scoring of their group is over."""

    group_id: int
    indices: tuple[int, ...]
    charged: bool = True  # false for the bystanders of a crash, which run again for free
    final: bool = False  # give the group up, whatever retries are left


class ExampleUnusable(Struct, frozen=True):
    """No retry can help, as with a prompt longer than the context. It is left out until the config changes."""

    group_id: int
    lasting: bool = True  # if not, the cause may lie outside the config, so the next start tries it again


class GroupScored(Struct, frozen=True):
    group_id: int
    rewards: tuple[float, ...]
    tokens: int
    teaches: bool = False  # even if its rewards are all equal


class EvalRequested(Struct, frozen=True):
    """Run a group on each of an environment's first `examples` held-out examples, ahead of all training."""

    version: int
    env: str
    examples: int
    size: int
    limits: LaneConfig | None = None  # the caps of an environment that is not trained on


class LaneSetAside(Struct, frozen=True):
    """Train on no more of an environment until a restart. Its scored groups still train, and no example is lost."""

    env: str


Event = (
    Tick
    | VersionServed
    | OlderVersionSpare
    | VersionPublished
    | RolloutEnded
    | RolloutsFailed
    | ExampleUnusable
    | GroupScored
    | EvalRequested
    | LaneSetAside
)


# Decisions. A driver carries them out in order.


class StartRollout(Struct, frozen=True):
    ticket: Ticket
    index: int


class ScoreGroup(Struct, frozen=True):
    """All of the group's rollouts have ended."""

    ticket: Ticket


class DiscardGroup(Struct, frozen=True):
    """Cancel whatever of the group still runs, and forget it. Its slots are already counted as free."""

    ticket: Ticket
    reason: str  # "failed", "unusable", "constant" or "evicted"


class Record(Struct, frozen=True):
    """Append this to the journal. After a restart, `journal.merge` makes the scheduler's `stored` of the entries."""

    entry: bytes


class WriteChunk(Struct, frozen=True):
    step: int
    index: int
    group_ids: tuple[int, ...]


class SealStep(Struct, frozen=True):
    step: int
    chunks: int
    ends_data: bool = False  # `max_epochs` ran out: no step follows
    position: bytes = b""  # the snapshot as the step was sealed


class WakeAt(Struct, frozen=True):
    """Send a `Tick` at this time, unless a later `WakeAt` replaces it."""

    time_s: float


class Warn(Struct, frozen=True):
    message: str


Decision = StartRollout | ScoreGroup | DiscardGroup | Record | WriteChunk | SealStep | WakeAt | Warn
