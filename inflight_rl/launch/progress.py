"""Whether a run has anything left to do, told from its folder alone."""

from contracts.config import Config
from contracts.store import files
from contracts.store.folder import RunFolder


def is_finished(config: Config, folder: RunFolder) -> bool:
    """The last step is published, checkpointed and evaluated."""
    step = folder.weights.newest()
    if not step or step not in files.numbered(folder.checkpoints):
        return False
    if config.orchestrator.eval and step not in folder.metrics.read("eval")[0]:
        return False
    return (config.max_steps is not None and step >= config.max_steps) or _data_ends_at(step, config, folder)


def _data_ends_at(step: int, config: Config, folder: RunFolder) -> bool:
    sealed, max_epochs = folder.batches.steps(), config.orchestrator.max_epochs
    if not sealed or max_epochs is None:
        return False
    seal = folder.batches.read_seal(sealed[-1])
    last_step = seal.step if seal.chunks else seal.step - 1
    return seal.ends_epochs is not None and seal.ends_epochs >= max_epochs and step >= last_step
