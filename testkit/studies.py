"""What a study keeps of its finished runs, and the interval of a mean over seeds."""

import hashlib
import json
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Figures = dict[str, Any]
Table = list[list[object]]  # its header comes first

_T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # Student's t, from 1 degree of freedom


class Results:
    """A JSON line for each finished run, so that a study can be stopped and go on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: list[Figures] = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def of(self, arm: str) -> list[Figures]:
        return sorted((row for row in self.rows if row["arm"] == arm), key=lambda row: row["seed"])

    def once(self, arm: str, seed: int, settings: object, measure: Callable[[], Figures]) -> Figures:
        """An arm whose `settings` have changed loses all its runs, so that no mean mixes old ones with new."""
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        kept = [row for row in self.rows if row["arm"] != arm or row["settings"] == digest]
        if found := next((row for row in kept if (row["arm"], row["seed"]) == (arm, seed)), None):
            return found
        print(f"Running {arm}, seed {seed}", file=sys.stderr, flush=True)
        self.rows = [*kept, {"arm": arm, "seed": seed, "settings": digest, **measure()}]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        staged = self._path.with_suffix(".staged")
        staged.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        staged.replace(self._path)
        return self.rows[-1]


class Interval(NamedTuple):
    mean: float
    half_width: float  # of Student's 95% interval; infinite for one value

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval":
        if len(values) == 1:
            return cls(values[0], math.inf)
        return cls(statistics.fmean(values), _T_975[len(values) - 2] * statistics.stdev(values) / len(values) ** 0.5)

    def __format__(self, form: str) -> str:
        return f"{self.mean:{form}} ± {self.half_width:{form.lstrip('+')}}"


def markdown(table: Table) -> str:
    header, *lines = table
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (header, ["---"] * len(header), *lines))
