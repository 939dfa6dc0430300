"""Warnings from a worker. Whatever it logs as a warning is shown by the orchestrator, under the environment's name."""

from functools import lru_cache

from loguru import logger


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("{}", message)
