"""What the processes agree on: the config, the records, and the run folder with its formats."""
