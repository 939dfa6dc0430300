"""Sizes beyond which input is refused."""

from pydantic import Field, PositiveFloat, PositiveInt

from contracts.config.section import Section
from contracts.limits import MOST_MEGAPIXELS, Limits

_DEFAULT = Limits()


class LimitsConfig(Section):
    request_mib: PositiveFloat = _DEFAULT.request_mib
    """The largest body of a request to a server that we start, or to a rollout's endpoint."""
    row_mib: PositiveFloat = _DEFAULT.row_mib
    """The largest example. A larger one is skipped and reported."""
    nesting: int = Field(default=_DEFAULT.nesting, ge=16, le=200)
    """The most levels of lists and objects in a request or an example."""
    image_megapixels: float = Field(default=_DEFAULT.image_megapixels, gt=0, le=MOST_MEGAPIXELS)
    """The largest image, in millions of pixels."""
    turns: PositiveInt = 2000
    """The `max_turns` of an environment that sets none."""

    @property
    def for_workers(self) -> Limits:
        return Limits(self.request_mib, self.row_mib, self.nesting, self.image_megapixels)
