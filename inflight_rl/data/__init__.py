"""A run's rollouts and metrics, as rows and for other tools."""
