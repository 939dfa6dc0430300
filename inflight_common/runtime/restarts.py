"""The one restart policy: pause twice as long after each failure in a row, and give up after too many."""

import math
from dataclasses import dataclass


@dataclass
class RestartPolicy:
    limit: float = math.inf  # restarts in a row
    first_pause_s: float = 0.0
    longest_pause_s: float = 60.0
    in_a_row: int = 0

    def progressed(self) -> None:
        """The process has done some of its work, so its earlier failures no longer count."""
        self.in_a_row = 0

    def failed(self) -> float | None:
        """The pause before the next start, or None to give up."""
        if self.in_a_row >= self.limit:
            return None
        self.in_a_row += 1
        return min(self.first_pause_s * 2.0 ** min(self.in_a_row - 1, 32), self.longest_pause_s)
