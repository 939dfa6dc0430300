"""Takes a stopped run back to an earlier step."""

from pathlib import Path

from contracts.store import checksums, files, rewinding
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, DamagedFileError


def rewind(run: Path, step: int) -> int:
    """Returns how many steps the trainer has to replay to get there. Servers may stay up."""
    folder = RunFolder.open(run)
    folder.saved_config()  # refuses a folder of batches alone
    folder.processes.wait_until_gone(lambda process: process.role in rewinding.RUN_ROLES)
    folder.repair_records()
    rewinding.finish(folder)
    trained = folder.trained_step()
    if not folder.origin <= step <= trained:
        raise ConfigError(f"{run} has no step {step}. Choose from {folder.origin} to {trained}.")
    checkpoints = files.numbered(folder.checkpoints)
    base = next(
        (each for each in checkpoints[::-1] if each <= step and checksums.is_intact(folder.checkpoint(each))), 0
    )
    try:
        folder.position(step)
        for replayed in range(base + 1, step + 1):
            folder.batches.verify(replayed)
    except DamagedFileError as error:
        choices = ", ".join(map(str, sorted({*checkpoints, *([] if folder.origin else [0])} - {step})))
        raise ConfigError(f"step {step} can't be restored: {error}. Go back to a checkpoint: {choices}.") from None
    rewinding.decide(folder, step, "rl rewind")
    rewinding.finish(folder)
    return step - base
