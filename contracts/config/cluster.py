"""`[cluster]`: where `rl train` runs the parts."""

from pydantic import PositiveFloat

from contracts.config.section import Section


class ClusterConfig(Section):
    stop_timeout_s: PositiveFloat = 30
    """How long the parts get to end by themselves, after Ctrl-C or a failure, before they are killed."""
