"""Sizes beyond which input is refused."""

from contracts.config.section import Section


class LimitsConfig(Section):
    pass
