"""What the trainer would need on GPUs, found with no GPU and no weights."""
