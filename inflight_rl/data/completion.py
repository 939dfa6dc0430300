"""Whether a run has anything left to do, told from its folder alone."""

from contracts.config import Config
from contracts.store import checksums, files
from contracts.store.evaluations import failed_envs
from contracts.store.folder import RunFolder
from inflight_common.errors import DamagedFileError


def is_finished(config: Config, folder: RunFolder) -> bool:
    """The last step is published, checkpointed and evaluated. If those files are damaged, the parts mend them."""
    step = folder.weights.newest()
    if not step or not folder.checkpoint(step).exists():
        return False
    evaluated = folder.metrics.last("eval") or {}
    if config.orchestrator.eval and (evaluated.get("step") != step or failed_envs(evaluated)):
        return False
    saved = (folder.weights.folder(step), folder.checkpoint(step))
    return is_last_step(step, config, folder) and all(map(checksums.is_intact, saved))


def trainer_has_work(config: Config, folder: RunFolder) -> bool:
    """For a trainer that has finished: its last weights were withdrawn, or the data goes on after all."""
    wanted = max([folder.origin, *files.numbered(folder.batches.path)])
    return folder.weights.newest() < min(wanted, config.max_steps or wanted)


def is_last_step(step: int, config: Config, folder: RunFolder) -> bool:
    """By `max_steps`, or because the data ends there."""
    if config.max_steps is not None and step >= config.max_steps:
        return True
    sealed, max_epochs = folder.batches.newest(), config.orchestrator.max_epochs
    if not sealed or max_epochs is None:
        return False
    try:
        seal = folder.batches.read_seal(sealed)
    except DamagedFileError:
        return False  # the parts know it from the journal and the checkpoint
    last_step = seal.step if seal.chunks else seal.step - 1
    return seal.ends_epochs is not None and seal.ends_epochs >= max_epochs and step >= last_step
