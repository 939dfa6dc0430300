"""A run's metrics as they become final: each step once, in order, with all its writers' keys. Within one lineage."""

from contracts.store.folder import RunFolder
from contracts.store.metrics import Row, Writer


class Tail:
    def __init__(self, folder: RunFolder, after_step: int = 0, after_evaluation: int = -1) -> None:
        self._folder = folder
        self._step, self._evaluation = after_step, after_evaluation
        self._offsets: dict[Writer, int] = {"trainer": 0, "orchestrator": 0, "eval": 0}
        self._waiting: dict[Writer, dict[int, Row]] = {writer: {} for writer in self._offsets}
        self.published = 0

    def read(self) -> tuple[list[Row], list[Row]]:
        """The new steps, and the new evaluations. Until a step's weights are out, a crash may have it done again."""
        self.published = self._folder.weights.newest()
        for writer, offset in self._offsets.items():
            rows, self._offsets[writer] = self._folder.metrics.read(writer, offset)
            self._waiting[writer].update(rows)
        trained, collected = self._take("trainer", self._step), self._take("orchestrator", self._step)
        evaluated = self._take("eval", self._evaluation)
        steps = sorted(trained.keys() | collected.keys())
        self._step = max([self._step, *steps])
        self._evaluation = max([self._evaluation, *evaluated])
        return [trained.get(s, {}) | collected.get(s, {}) for s in steps], [evaluated[s] for s in sorted(evaluated)]

    def _take(self, writer: Writer, after: int) -> dict[int, Row]:
        rows = self._waiting[writer]
        self._waiting[writer] = {step: row for step, row in rows.items() if step > self.published}
        return {step: row for step, row in rows.items() if after < step <= self.published}
