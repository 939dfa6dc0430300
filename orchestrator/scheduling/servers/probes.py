"""Checks that a server really serves the weights it was told to load.

The trainer publishes the log-probabilities of a fixed text with every version. The server has to give the same ones,
within the rounding of the dtypes in use.
"""

from collections.abc import Sequence
from statistics import fmean

from contracts.store.weights import Manifest
from inflight_common.errors import RunError

# Mean gaps in nats. Rounding stays well below these; another model or a stale one, in time, goes far above.
_EXACT_TOLERANCE = 0.005
_ROUNDED_TOLERANCE = 0.5
# Weights that moved the trainer's answer by this much can't leave the server's answer the same to the last bit.
_EXACT_MOVEMENT = 1e-3
_ROUNDED_MOVEMENT = 0.05


class ProbeCheck:
    """One server's answers over time."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._served: Sequence[float] = ()
        self._expected_then: Sequence[float] = ()  # what the trainer said when the server first gave `_served`

    def check(self, manifest: Manifest, served: Sequence[float]) -> float:
        """The mean gap to the trainer's log-probabilities. Raises if it shows other weights."""
        assert manifest.probe is not None
        expected = manifest.probe.logprobs
        exact = manifest.dtype == manifest.compute_dtype == "float32"
        if served != self._served:
            self._served, self._expected_then = served, expected
        elif _gap(expected, self._expected_then) > (_EXACT_MOVEMENT if exact else _ROUNDED_MOVEMENT):
            raise RunError(
                f"the weight sync is dead: {self._url} reports that it loaded version {manifest.version}, but answers "
                "exactly as before. Check that it sees this run folder under the same path, and read its log."
            )
        gap = _gap(served, expected)
        if not gap <= (_EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE):
            raise RunError(
                f"{self._url} does not serve version {manifest.version} after loading it: its log-probabilities are "
                f"{gap:.3g} off the trainer's. Check that it runs model.name, unquantised, and in inference.dtype "
                f"({manifest.dtype})."
            )
        return gap


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))
