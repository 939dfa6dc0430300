"""A temporary folder for large files, which goes with this process even if that is killed."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inflight_common.runtime.managed import ManagedProcess


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # `cat` only waits. Its reaper deletes the folder after it.
    with (
        tempfile.TemporaryDirectory(prefix="inflight-") as folder,
        ManagedProcess(["cat"], scratch=Path(folder), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as waiting,
    ):
        assert waiting.stdin
        with waiting.stdin:
            yield Path(folder)
