"""Errors that are shown without a traceback, and the exit codes they lead to."""

import traceback
from enum import IntEnum

_CAUSE_CHARACTERS = 800


class ExitCode(IntEnum):
    FINISHED = 0
    FAILED = 1
    BAD_CONFIG = 2
    DISK_FULL = 3
    CRASHED = 75  # of a part alone: starting it again may well help
    INTERRUPTED = 130


class RunError(Exception):
    """A failure with a known cause. The message names the cause and, where there is one, the fix."""

    exit_code = ExitCode.FAILED


class ConfigError(RunError):
    """Input that has to change: running the same command again would fail the same way."""

    exit_code = ExitCode.BAD_CONFIG


class DiskFullError(RunError):
    """No room to write. Starting again at once would fail the same way."""

    exit_code = ExitCode.DISK_FULL


class CrashError(RunError):
    """A process of this part died or froze. It is the one failure after which a supervisor starts the part again."""

    exit_code = ExitCode.CRASHED


class DamagedFileError(RunError):
    """A file of the run folder is torn, or fails its checksum."""


def error_of(code: int, message: str) -> RunError:
    """The error that leads to an exit code, to pass on another process's failure."""
    kinds = (ConfigError, DiskFullError, CrashError)
    return next((kind for kind in kinds if kind.exit_code == code), RunError)(message)


def leaf_errors(error: BaseException) -> list[BaseException]:
    """Unwrap the exception groups that task groups raise."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaf_errors(inner)]
    return [error]


def causes(error: BaseException) -> list[BaseException]:
    """The error and all that led to it, nearest first."""
    found = [error]
    for each in found:
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        found += [cause for cause in (each.__cause__, each.__context__, *inner) if cause and cause not in found]
    return found


def in_one_line(error: BaseException) -> str:
    """An unexpected error's kind, message and place."""
    text = " ".join(str(error).split())[:_CAUSE_CHARACTERS]
    place = [f" (at {each.filename}:{each.lineno})" for each in traceback.extract_tb(error.__traceback__, limit=-1)]
    return f"{type(error).__name__}{': ' if text else ''}{text}{''.join(place)}"
