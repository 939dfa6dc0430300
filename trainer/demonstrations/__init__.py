"""From rows of conversations to the batches of the supervised steps."""
