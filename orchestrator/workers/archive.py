"""Keeps failed transcripts and judges' replies, as JSON lines beside the logs. Several processes append to each."""

import time
from pathlib import Path
from typing import Any

import msgspec
from loguru import logger

from contracts.store.files import FORMAT

FAILURES = "failures.jsonl"
JUDGES = "judges.jsonl"


def keep(path: Path, env: str, **fields: Any) -> None:
    try:
        line = msgspec.json.encode({"format": FORMAT, "time": time.time(), "env": env, **fields}, enc_hook=repr)
        with path.open("ab", buffering=0) as file:
            file.write(line + b"\n")
    except (OSError, TypeError, ValueError) as error:  # a record of a failure must not become one
        logger.debug("could not append to {}: {}", path, error)
