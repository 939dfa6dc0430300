"""Logs and trackers."""

from contracts.config.section import Section


class LogConfig(Section):
    pass


class TrackersConfig(Section):
    pass
