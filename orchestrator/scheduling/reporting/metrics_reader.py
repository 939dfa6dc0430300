"""A lineage's metrics as they become final: each step once, in order, with all its writers' keys.

An evaluation that was run again comes again, and the later one counts.
"""

from collections.abc import Iterator

from contracts.store.folder import RunFolder
from contracts.store.metrics import WRITERS, Row, Writer

_BYTES_AT_ONCE = 2**20


class MetricsReader:
    def __init__(self, folder: RunFolder, after_step: int = 0, after_evaluation: int = -1) -> None:
        self._folder = folder
        self._given = {"trainer": after_step, "orchestrator": after_step, "eval": after_evaluation}
        self._offsets = dict.fromkeys(WRITERS, 0)
        self._waiting: dict[Writer, dict[int, Row]] = {writer: {} for writer in WRITERS}
        self.published = 0

    def read(self) -> Iterator[tuple[list[Row], list[Row]]]:
        """New steps and new evaluations, in pieces. Until a step's weights are out, a crash may have it done again."""
        self.published = self._folder.weights.newest()
        if (newest := self._folder.metrics.last("trainer")) and newest.get("phase") == "sft":  # few of those publish
            self.published = max(self.published, newest["step"])
        unread, known = set(WRITERS), dict.fromkeys(WRITERS, -1)
        while unread:
            writer = min(unread, key=known.__getitem__)  # the one furthest behind, so that few rows wait
            rows, offset = self._folder.metrics.read(writer, self._offsets[writer], _BYTES_AT_ONCE)
            if offset - self._offsets[writer] < _BYTES_AT_ONCE:
                unread.remove(writer)
            self._offsets[writer], known[writer] = offset, max([known[writer], *rows])
            self._waiting[writer].update(rows)
            # The last step of a piece may stand again at the start of the next.
            last = min([self.published, *(known[each] - 1 for each in unread)])
            trained, collected, evaluated = (self._take(each, last) for each in ("trainer", "orchestrator", "eval"))
            steps = [trained.get(step, {}) | collected.get(step, {}) for step in sorted({*trained, *collected})]
            if steps:
                self._given["trainer"] = self._given["orchestrator"] = steps[-1]["step"]
            yield steps, [evaluated[step] for step in sorted(evaluated)]

    def _take(self, writer: Writer, last: int) -> dict[int, Row]:
        rows = self._waiting[writer]
        self._waiting[writer] = {step: row for step, row in rows.items() if step > last}
        return {step: row for step, row in rows.items() if self._given[writer] < step <= last}
