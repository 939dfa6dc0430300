"""What outlives a crash.

An entry holds the new values of whatever one event changed, and a snapshot is the entry that holds everything. So
restoring is only merging: no decision is made twice, and the config may have changed in between.

These are stored: a new field needs a default, and no field is renamed or reused.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from contracts.store.checked_json import FORMAT as FORMAT
from contracts.store.checked_json import MALFORMED, Versioned, check_format
from inflight_common.errors import DamagedFileError

Pool = Literal["normal", "easy", "hard", "unusable", "failing"]


class Outcome(Struct, frozen=True, array_like=True):
    """Of a scored group."""

    reward: float  # the mean
    spread: float
    teaches: bool


class Tally(Struct, array_like=True):
    """Of the groups of a lane, or of one of its levels: see `curriculum/history.py`."""

    first_version: int  # the sums count from these two, which keeps them precise
    first_reward: float
    groups: int = 0
    reward: float = 0.0
    spread: float = 0.0
    teaching: float = 0.0
    sums: list[float] = []


class Place(Struct, omit_defaults=True):
    """A claim on a batch, and the group that holds it. The ledger is one of these for each group not yet in a chunk."""

    key: int  # the id of its first group: a replacement keeps its turn
    env: str
    group_id: int
    example: int
    replacements: int = 0  # constant groups that held it before
    step: int = 0  # the step it would train at if no groups swapped; 0 while there is none
    version: int | None = None  # set when its group opens
    tokens: int | None = None  # set when its group is scored
    picked: bool = False  # it is part of the next chunk
    outcome: Outcome | None = None  # of its scored group, in a run with a curriculum


class LaneState(Struct, omit_defaults=True):
    examples: int
    quotas: list[int]  # groups still to pick for each frozen step, from the first that is not sealed
    credit: float = 0.0  # groups that its share is owed
    epoch: int = 0
    position: int = 0  # in the epoch's order
    returned: list[int] = []  # examples that were drawn but never run, and come before that order
    group_tokens: float = 0.0  # a moving mean
    measured: int = 0  # groups behind that mean
    edited: bool = False  # this epoch's order leaves out the lane's `Entry.drawn`
    rows: int = 0  # the version of its examples that all positions refer to
    code: str = ""  # as `LaneSpec` had these two
    conditions: str = ""


class Failures(Struct, omit_defaults=True):
    """Of one example."""

    owed: int = 0  # groups that came to nothing, and are yet to be made up for
    in_a_row: int = 0
    back_in: int = 0  # the epoch in which it leaves the pool "failing"


class Counters(Struct, omit_defaults=True):
    sealed: int = 0
    frozen: int = 0  # the last step that has quotas
    served: int = 0
    chunks: int = 0  # of the step after the sealed one
    next_id: int = 0
    owed: float = 0.0  # the frozen steps' sizes less what has been picked, in rollouts or in tokens
    data_ended: bool = False
    max_epochs: int | None = None  # with which it ended


class Entry(Struct, omit_defaults=True):
    format: int
    counters: Counters | None = msgspec.field(default=None, name="progress")
    lanes: dict[str, LaneState] = {}
    places: dict[int, Place | None] = {}  # by key; None once it has left the ledger
    pools: dict[str, dict[int, Pool]] = {}  # by lane and example
    failures: dict[str, dict[int, Failures]] = {}  # likewise
    drawn: dict[str, bytes] = {}  # by lane, packed: what its epoch had drawn when the examples were edited
    tallies: dict[str, dict[float | None, Tally]] = {}  # by lane and level
    streaks: dict[str, dict[int, int]] = {}  # constant groups in a row, by lane and example


class Journal:
    """Collects what an event changes. It holds the live records, so later changes by the same event are included."""

    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self._entry: Entry | None = None

    @property
    def entry(self) -> Entry:
        if self._entry is None:
            self._entry = Entry(FORMAT, self.counters)
        return self._entry

    def flush(self) -> bytes | None:
        entry, self._entry = self._entry, None
        return None if entry is None else msgspec.msgpack.encode(entry)


def merge(stored: Iterable[bytes]) -> Entry:
    whole = Entry(FORMAT)
    for data in stored:
        entry = _decode(data)
        whole.counters = entry.counters
        whole.lanes.update(entry.lanes)
        whole.places.update(entry.places)
        for table in ("pools", "failures", "tallies", "streaks"):
            for name, changed in getattr(entry, table).items():
                getattr(whole, table).setdefault(name, {}).update(changed)
        whole.drawn.update(entry.drawn)
    return whole


def reopened(position: bytes | None, step: int) -> Entry:
    """The state at the seal of `step`, with all later groups yet to run. With no `position` the data begins there."""
    entry = Entry(FORMAT, Counters(sealed=step, frozen=step)) if position is None else _decode(position)
    if entry.counters is None or entry.counters.sealed != step:
        raise DamagedFileError(f"the position stored for step {step} is another step's")
    entry.counters.served = step
    for place in filter(None, entry.places.values()):
        place.version = place.tokens = place.outcome = None
    return entry


def _decode(data: bytes) -> Entry:
    try:
        check_format("the scheduler's journal", msgspec.msgpack.decode(data, type=Versioned).format)
        return msgspec.msgpack.decode(data, type=Entry)
    except MALFORMED as error:
        raise DamagedFileError(f"the scheduler's journal is damaged: {error}") from None
