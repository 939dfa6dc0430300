"""A run's rollouts, as rows and as files for other tools."""
