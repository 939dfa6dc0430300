"""What a benchmark reports."""

import statistics
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Figure:
    name: str
    ratios: list[float]  # one for each repeat, against a peer measured in the same repeat
    target: float
    at_most: bool = False  # the target is a ceiling, not a floor
    details: dict[str, Any] = field(default_factory=dict)

    def row(self) -> dict[str, Any]:
        ratio = statistics.median(self.ratios)
        return {
            "name": self.name,
            "ratio": round(ratio, 3),
            "target": self.target,
            "met": ratio <= self.target if self.at_most else ratio >= self.target,
            "spread": [round(min(self.ratios), 3), round(max(self.ratios), 3)],
            **self.details,
        }
