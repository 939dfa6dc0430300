"""Keeps failed transcripts and judges' replies, as JSON lines beside the logs. Several processes append to each."""

import time
from pathlib import Path
from typing import Any

import msgspec
from loguru import logger

from contracts.store import checked_json
from inflight_common.secrets import redact_json

FAILURES = "failures.jsonl"
JUDGES = "judges.jsonl"


def append(path: Path, env: str, **fields: Any) -> None:
    try:
        [told] = redact_json([msgspec.json.encode(fields, enc_hook=repr)])  # before the checksum is taken
        line = checked_json.line({"time": time.time(), "env": env, **msgspec.json.decode(told)})
        with path.open("ab", buffering=0) as file:
            file.write(line)
    except (OSError, TypeError, ValueError) as error:  # a record of a failure must not become one
        logger.debug("could not append to {}: {}", path, error)
