"""Going back to an earlier step, because the user asks or because a later batch is damaged.

`rewind.json` commits the decision. A part that sees it stops, and whoever next claims the folder carries it out, once
no part is left. Every move is safe to repeat, so a crash on the way only delays it.
"""

import os

import msgspec
from loguru import logger

from contracts.store import files
from contracts.store.layout import RunLayout
from contracts.store.lineages import Lineage
from contracts.store.metrics import WRITERS
from contracts.store.quarantine import next_quarantine
from inflight_common.errors import CrashError, DamagedFileError
from inflight_common.runtime.waiting import Wait

_WRITING_ROLES = ("orchestrator", "trainer", "rank")
RUN_ROLES = ("supervisor", *_WRITING_ROLES)  # a server only reads, so it may stay up through anything
_DECISION = "rewind.json"
_STOPPING_S = 30


class _Decision(msgspec.Struct):
    lineage: Lineage
    place: str  # in `aside/`


def decide(folder: RunLayout, step: int, cause: str) -> None:
    lineage = Lineage(number=folder.lineages.newest().number + 1, step=step, cause=cause)
    files.commit_record(folder.path / _DECISION, _Decision(lineage, next_quarantine(folder.path, "rewind").name))


def abandon(folder: RunLayout, step: int, damage: DamagedFileError) -> None:
    """Decide to make a damaged step again, and all that came of it. Raises if there is nothing to make it from."""
    if not _can_make_again(folder, step):
        raise DamagedFileError(f"{damage}. Restore it from a copy.")
    try:
        folder.position(step - 1)
    except DamagedFileError as error:
        raise DamagedFileError(f"{damage}, and {error}. Restore them, or go back further with `rl rewind`.") from None
    logger.warning("{}. The run falls back to step {}, and the later examples run again.", damage, step - 1)
    decide(folder, step - 1, str(damage).replace(f"{folder.path}{os.sep}", ""))


def is_in_use(folder: RunLayout, roles: tuple[str, ...] = RUN_ROLES) -> bool:
    return any(process.role in roles for process in folder.processes.alive())


def stop_if_rewound(folder: RunLayout, *, starting: bool = False) -> None:
    """For a part that holds its place: raises if a rewind waits for it to stop, or was made as it was `starting`."""
    if files.appeared(folder.path / _DECISION) or (starting and folder.lineages.newest().name != folder.lineage):
        raise CrashError("the run is going back to an earlier step. Started again, it goes on from there.")


def recover(folder: RunLayout) -> None:
    """Finish a rewind. In a folder that nobody works in, also fall back from a damaged batch that is still needed."""
    finish(folder)
    first, last = max(files.numbered(folder.checkpoints), default=0) + 1, folder.batches.newest()
    if is_in_use(folder) or not _can_make_again(folder, last):
        return
    for step in range(first, last + 1) if folder.batches.folder(first).exists() else ():
        try:
            folder.batches.verify(step)
        except DamagedFileError as error:
            abandon(folder, step, error)
            finish(folder)
            return


def finish(folder: RunLayout) -> None:
    path = folder.path / _DECISION
    if not files.appeared(path):
        return
    with folder.processes.hold_for(os.getpid(), "rewind", "rewind"):
        if not files.appeared(path):
            return
        wait = Wait("the orchestrator and the trainer to stop for a rewind", _STOPPING_S, "Stop them both.")
        wait.block_until(lambda: not is_in_use(folder, _WRITING_ROLES))
        decision = files.read_record(path, _Decision)
        _quarantine_later_steps(folder, decision)
        folder.lineages.add(decision.lineage)
        path.unlink(missing_ok=True)
        files.sync(folder.path)  # or a power cut could bring it back, and undo the work done since
    vars(folder).pop("lineage", None)
    place = folder.quarantine / decision.place
    logger.info("went back to step {}. What came later is in {}", decision.lineage.step, place)


def _can_make_again(folder: RunLayout, step: int) -> bool:
    """Not in a folder that was given another run's batches to replay."""
    return folder.origin < step <= folder.rl_origin() or folder.starts.newest("orchestrator") is not None


def _quarantine_later_steps(folder: RunLayout, decision: _Decision) -> None:
    step, place = decision.lineage.step, folder.quarantine / decision.place
    stepwise = {folder.weights.path: "", folder.checkpoints: "", folder.batches.path: "", folder.evals: ".jsonl"}
    for parent, suffix in stepwise.items():
        for later in reversed(files.numbered(parent, "step_", suffix)):
            if later > step:
                files.move(parent / f"step_{later}{suffix}", place / parent.name / f"step_{later}{suffix}")
    if folder.journal.exists():
        files.move(folder.journal, place / folder.journal.name)
    for writer in WRITERS:
        if (path := folder.metrics.file(writer)).exists():
            files.link(path, place / path.relative_to(folder.path))
            folder.metrics.cut(writer, step)
