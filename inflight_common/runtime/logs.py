"""Each process's log, in the terminal and in a file of its own. Every line passes through `redact`.

The orchestrator bounds the files, by `keep.log_mib`.
Workers import this, perhaps in another virtual environment, so it needs only loguru and msgspec.
"""

import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from loguru import logger

from inflight_common.secrets import redact
from inflight_common.text import printable

if TYPE_CHECKING:
    from loguru import Message, Record

_COLOURS = {"WARNING": "\x1b[33m", "ERROR": "\x1b[31m", "CRITICAL": "\x1b[31m"}
_TEXT_LINE = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}) ([A-Z]+) +(?:\[([\w.]+)\] )?(.*)")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_MAX_ENTRY_CHARACTERS = 2**16


class Entry(msgspec.Struct, omit_defaults=True):
    time: str
    level: str  # loguru's, or OUTPUT for what a process printed
    message: str
    pid: int | None = None
    library: str | None = None  # the name of the standard library's logger that it came through


def log_to_terminal(role: str) -> None:
    def show(message: "Message") -> None:
        record, stream = message.record, sys.stderr
        text = plain(redact(_text_of(record)))
        text = f"warning: {text}" if record["level"].name == "WARNING" else text
        if (colour := _COLOURS.get(record["level"].name)) and stream.isatty() and not os.environ.get("NO_COLOR"):
            text = f"{colour}{text}\x1b[0m"
        with suppress(OSError):  # a terminal that is gone must not end a run
            stream.write(f"{record['time']:%H:%M:%S} {role}: {text}\n")
            stream.flush()

    logger.remove()
    # `diagnose` would print the values of variables, keys among them. Libraries print their own lines.
    logger.add(show, level="INFO", filter=lambda record: "library" not in record["extra"], diagnose=False)


def log_to_file(path: Path, json_lines: bool = False, *, libraries: bool = True) -> int:
    """Returns the sink. Libraries' warnings go there too, unless the caller knows that its standard error does."""

    def keep(message: "Message") -> None:
        record = message.record
        library = record["extra"].get("library")
        _append(path, json_lines, Entry(_now(), record["level"].name, _text_of(record), os.getpid(), library))

    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    if libraries:
        logging.setLogRecordFactory(_library_record)
        logging.captureWarnings(True)
    return logger.add(keep, level="DEBUG", backtrace=False, diagnose=False)


def output_to(path: Path, json_lines: bool) -> Callable[[str], None]:
    """Logs what a child prints."""
    return lambda text: _append(path, json_lines, Entry(_now(), "OUTPUT", text))


def output_to_terminal(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def whole_lines(pipe: int) -> Iterator[str]:
    """What comes through a pipe, cut only at the ends of lines, so that no secret is cut in two. Closes the pipe."""
    rest = b""
    with os.fdopen(pipe, "rb", buffering=0) as stream:
        while chunk := stream.read(_MAX_ENTRY_CHARACTERS // 2):
            whole, cut, rest = (rest + chunk).replace(b"\r\n", b"\n").replace(b"\r", b"\n").rpartition(b"\n")
            if not cut and len(rest) > _MAX_ENTRY_CHARACTERS // 2:
                whole, rest = rest, b""
            if whole or cut:
                yield whole.decode(errors="replace")
    if rest:
        yield rest.decode(errors="replace")


def plain(text: str) -> str:
    """Without colours, and with other control characters spelled out."""
    lines = _COLOUR_CODE.sub("", text).expandtabs().split("\n")
    return "\n".join(line if line.isprintable() else printable(line) for line in lines)


def parse_line(line: bytes) -> Entry | None:
    """A line of a log in either form. None for one that only continues an entry."""
    if line.startswith(b"{"):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(line, type=Entry)
    found = _TEXT_LINE.match(line.decode(errors="replace"))
    return Entry(found[1], found[2], found[4], library=found[3]) if found else None


def _append(path: Path, json_lines: bool, entry: Entry) -> None:
    entry.message = plain(redact(entry.message)[:_MAX_ENTRY_CHARACTERS])
    if json_lines:
        data = msgspec.json.encode(entry)
    else:
        source = f"[{entry.library}] " if entry.library else ""
        # Further lines are indented, so that no text can pass for an entry.
        data = f"{entry.time} {entry.level: <7} {source}{entry.message}".replace("\n", "\n    ").encode()
    # A full disk is for the run's own writes to report.
    with suppress(OSError), path.open("ab", buffering=0) as file:
        file.write(data + b"\n")


def _library_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
    """Sees every record. A handler on the root logger would miss those of torch, transformers and uvicorn."""
    record = logging.LogRecord(*arguments, **keywords)
    if not record.levelno or record.levelno < logging.WARNING:
        return record
    with suppress(Exception):  # arguments that don't fit the message are for `logging` to report
        if (text := redact(original := record.getMessage())) != original:
            record.msg, record.args = text, None  # for the library's own handlers
        if record.exc_info:
            record.exc_text = redact("".join(traceback.format_exception(*record.exc_info)).rstrip())
            text = f"{text}\n{record.exc_text}"
        level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        logger.bind(library=record.name).log(level, "{}", text.rstrip())
    return record


def _text_of(record: "Record") -> str:
    error = record["exception"]
    trace = traceback.format_exception(error.type, error.value, error.traceback) if error else []
    return f"{record['message']}\n{''.join(trace)}".rstrip()


def _now() -> str:
    return datetime.now().isoformat(" ", "milliseconds")
