"""Where the orchestrator goes on from: the write-ahead log, or else the position that was stored with the last batch.

From a position no example is lost either, but the groups that were scored since run again.
"""

from collections.abc import Callable
from contextlib import suppress

from contracts.store import files, rewinding
from contracts.store.folder import RunFolder
from contracts.store.quarantine import quarantine
from inflight_common.errors import CrashError, DamagedFileError
from orchestrator.scheduling.core.journal import Counters, Entry, merge, reopened
from orchestrator.scheduling.log.write_ahead import Transaction, WriteAheadLog


def recover(folder: RunFolder, wal: WriteAheadLog, redo: Callable[[Transaction], None]) -> Entry:
    """The scheduler's state, with the batches on disk brought in line with it."""
    files.clear_staging(folder.journal)
    try:
        stored = _from_wal(folder, wal, redo)
    except DamagedFileError as error:
        return _from_position(folder, error)
    return stored or _from_position(folder, DamagedFileError(f"{folder.journal} is missing"))


def last_state(folder: RunFolder) -> Entry:
    """As `recover`, but it only reads, so the run may be going."""
    with suppress(DamagedFileError):
        if found := WriteAheadLog(folder.journal).recover():
            return merge(found.entries)
    step = _last_position(folder)
    return reopened(_position(folder, step), step)


def _last_position(folder: RunFolder) -> int:
    return max(folder.batches.newest(), _start(folder), *files.numbered(folder.checkpoints))


def _start(folder: RunFolder) -> int:
    """The step after which this lineage's scheduler began."""
    return max(folder.lineages.newest().step, folder.rl_origin())


def _position(folder: RunFolder, step: int) -> bytes | None:
    return None if step == folder.rl_origin() else folder.position(step)


def _from_wal(folder: RunFolder, wal: WriteAheadLog, redo: Callable[[Transaction], None]) -> Entry | None:
    if not (found := wal.recover()):
        return None
    stored = merge(found.entries)
    try:
        for transaction in found.tail:
            redo(transaction)
        _check_batches(folder, stored.counters or Counters())
        for place in stored.places.values():
            if place and place.tokens is not None:
                wal.read(place.group_id)
    except DamagedFileError as error:
        raise found.torn_end or error from None
    if found.torn_end:
        warning = f"{found.torn_end}. Resuming from the last whole state before it."
        quarantine(folder.path, [wal.newest], warning, leave=True)
    return stored


def _check_batches(folder: RunFolder, counters: Counters) -> None:
    batches, sealed, trained = folder.batches, counters.sealed, folder.trained_step()
    reached = max(batches.newest(), trained, folder.metrics.last_step("orchestrator"))
    if reached > sealed or len(batches.chunks(sealed + 1)) > counters.chunks:
        raise DamagedFileError(f"{folder.journal} is damaged: it ends before what is in {batches.path}")
    if sealed > max(trained, folder.lineages.newest().step) or batches.folder(sealed).exists():
        with files.expected(seal := batches.folder(sealed) / "seal.json"):
            seal.stat()
    batches.verify(sealed + 1, counters.chunks)


def _from_position(folder: RunFolder, damage: DamagedFileError) -> Entry:
    batches, start = folder.batches, _start(folder)
    step = _last_position(folder)
    if step < folder.trained_step():
        rewinding.abandon(folder, step + 1, damage)
        raise CrashError(f"{damage}. Started again, the run goes on from step {step}.")
    try:
        position = _position(folder, step)
    except DamagedFileError as error:
        raise DamagedFileError(
            f"{damage}, and {error}, so the run's place in its data is unknown. Go back a step with `rl rewind`, "
            "or if these batches are another run's, replay them with `trainer CONFIG` alone."
        ) from None
    unsealed = [batches.folder(later) for later in files.numbered(batches.path) if later > step]
    if unsealed or step > start or any(folder.journal.glob("*.bin")):
        warning = f"{damage}. Resuming from the end of step {step}; the examples that were under way run again."
        quarantine(folder.path, [*unsealed, folder.journal], warning)
    if folder.metrics.last_step("orchestrator") > step:
        folder.metrics.cut("orchestrator", step)
    return reopened(position, step)
