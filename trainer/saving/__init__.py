"""What the trainer writes, beside the next step: published weights and checkpoints."""
