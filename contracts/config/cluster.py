"""`[cluster]`."""

from contracts.config.section import Section


class ClusterConfig(Section):
    pass
