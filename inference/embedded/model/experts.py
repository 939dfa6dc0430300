"""The experts that each cached token was routed to. A token read from the cache keeps those that made its entry."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.embedded.model.tiles import Indices, Span
from inflight_models.routers import Routers


class ExpertCache:
    def __init__(self, routers: Routers, tokens: int) -> None:
        self._routers = routers
        self._slots = np.zeros((tokens, *routers.shape), np.uint8 if routers.experts <= 256 else np.uint16)

    def save(self, spans: list[Span]) -> None:
        """After the forward pass on them."""
        self._slots[np.concatenate([span.path[span.start :] for span in spans])] = self._routers.chosen().cpu().numpy()

    def read(self, slots: Indices) -> NDArray[Any]:
        return self._slots[slots]
