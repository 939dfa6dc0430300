"""Makes the batches: scored groups get their advantages as they enter a chunk, and a step its metrics with its seal."""

from collections.abc import Callable

from contracts.config import Config
from contracts.records import EncodedGroup
from contracts.store import files
from contracts.store.batches import Seal, write_position
from contracts.store.folder import RunFolder
from orchestrator.scheduling.advantages import assign_advantages
from orchestrator.scheduling.log.write_ahead import Transaction
from orchestrator.scheduling.reporting.batch import batch_metrics


def write_batches(
    folder: RunFolder, config: Config, transaction: Transaction, read_group: Callable[[int], EncodedGroup]
) -> None:
    """The chunks and seals that a logged transaction calls for. Blocking, and safe to repeat."""
    batches, metrics = folder.batches, folder.metrics
    for chunk in transaction.chunks:
        if not batches.has_chunk(chunk.step, chunk.index):
            groups = [read_group(group_id) for group_id in chunk.group_ids]
            assign_advantages([each.group for each in groups], config)
            batches.write_chunk(chunk.step, chunk.index, groups)
    for end in transaction.closings:
        if not batches.is_sealed(step := end.step):
            summaries = list(batches.summaries(step))
            if metrics.last_step("orchestrator") < step:
                metrics.append("orchestrator", step, batch_metrics(step, summaries, end.metrics))
            write_position(batches.folder(step), end.position)
            seal = Seal(step=step, chunks=end.chunks, groups=len(summaries), ends_epochs=end.ends_epochs)
            batches.write_seal(seal)
        files.clear_staging(batches.folder(step))
