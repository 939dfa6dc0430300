"""What the passes over all of an environment's examples share."""

import time
from typing import Any

from orchestrator.worker.envs.interface import Examples


def source_of(examples: Examples) -> Any:
    """A list of examples may name the rows that it is made from."""
    return getattr(examples, "source", examples)


def is_table(source: Any) -> bool:
    """Of Hugging Face."""
    return hasattr(source, "column_names") and hasattr(source, "select")


def would_overrun(started: float, done: int, count: int, limit_s: float) -> bool:
    """Whether `count` rows take longer than the limit, at the pace so far. The first tenth of it tells too little."""
    elapsed_s = time.monotonic() - started
    return elapsed_s > limit_s / 10 and elapsed_s * count > limit_s * done
