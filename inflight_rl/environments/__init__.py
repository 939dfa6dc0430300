"""What is installed, and what an environment holds. Neither needs a model."""
