"""The questions, in a file with no name, so that a worker's memory holds only those that it is running."""

import os
import pickle
import tempfile
from array import array
from collections.abc import Sequence
from typing import Any

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.qa.question import Question
from orchestrator.worker.envs.qa.reading.rows import Row


class Spool(Sequence[Question]):
    """Pickled, since a cell may hold any of Arrow's types. No other process can open the file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115, it lasts as long as the environment
        self._offsets = array("Q", [0])

    def append(self, question: Question) -> None:
        data = pickle.dumps(
            (question.row.place, question.row.cells, question.messages, question.answers, question.images)
        )
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(data))
            if self._offsets[-1] - self._offsets[-2] < len(data):
                raise OSError("the disk is full")
        except OSError as error:
            raise ConfigError(f"can't keep the questions in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, position: Any) -> Any:
        start, end = self._offsets[position], self._offsets[position + 1]
        place, cells, *rest = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return Question(Row(place, cells), *rest)

    def __del__(self) -> None:
        self._file.close()
