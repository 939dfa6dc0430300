"""The health checks, which feed the log, the live view, a run's last lines and the report."""

from orchestrator.scheduling.reporting.health.checks import Health
from orchestrator.scheduling.reporting.health.problem import Problem

__all__ = ["Health", "Problem"]
