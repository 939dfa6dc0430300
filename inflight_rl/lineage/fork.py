"""A new run from another's checkpoint."""

from pathlib import Path

from contracts.store import checksums, files
from contracts.store.folder import RunFolder
from contracts.store.lineages import Lineage
from inflight_common.errors import ConfigError, DamagedFileError


def fork(run: Path, new: Path, step: int | None = None) -> int:
    """Returns the step. The old run is only read, and may be running."""
    parent = RunFolder.open(run)
    if not (steps := files.numbered(parent.checkpoints)):
        raise ConfigError(f"{run} has no checkpoint yet. Train until its first, or stop it, which writes one.")
    step = steps[-1] if step is None else step
    if step not in steps:
        raise ConfigError(f"{run} has no checkpoint of step {step}. Choose from {', '.join(map(str, steps))}.")
    if new.exists() and not (new.is_dir() and not any(new.iterdir())):
        raise ConfigError(f"{new} already exists. Name a new or empty folder.")
    lineage = Lineage(step=step, cause=f"a fork of {parent.path.name}, lineage {parent.lineage}")
    try:
        with files.staged_folder(new.resolve()) as staged:
            folder = RunFolder(staged)
            checksums.verify(parent.checkpoint(step))
            # Links cost no room, and outlast the old run's pruning. The trainer publishes the weights from them.
            for path in parent.checkpoint(step).iterdir():
                files.link(path, folder.checkpoint(step) / path.name)
            folder.lineages.add(lineage)
            folder.starts.add("run", parent.saved_config().model_copy(update={"output_dir": new}), lineage, step + 1)
    except DamagedFileError as error:
        raise ConfigError(f"{error}. Fork from another checkpoint, with --step.") from None
    except OSError as error:
        raise ConfigError(f"can't fork step {step} to {new}: {error}") from error
    return step
