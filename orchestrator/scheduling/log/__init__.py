"""The orchestrator's writes to the run folder: the journal, the batches, and pruning."""
