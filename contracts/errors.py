"""Errors that are shown without a traceback, and the exit codes they lead to."""

from enum import IntEnum


class ExitCode(IntEnum):
    FINISHED = 0
    FAILED = 1
    BAD_CONFIG = 2
    INTERRUPTED = 130


class RunError(Exception):
    """A failure with a known cause. The message names the cause and, where there is one, the fix."""

    exit_code = ExitCode.FAILED


class ConfigError(RunError):
    """Input that has to change: running the same command again would fail the same way."""

    exit_code = ExitCode.BAD_CONFIG


class DamagedFileError(RunError):
    """A file of the run folder is torn, or fails its checksum."""


def leaf_errors(error: BaseException) -> list[BaseException]:
    """Unwrap the exception groups that task groups raise."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaf_errors(inner)]
    return [error]
