"""Users' and models' text, on its way from a file or to a terminal."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loguru import logger

from inflight_common.errors import ConfigError

Key = tuple[str | int, ...]  # the way to a value in nested tables and lists

# What editors and spreadsheets save. Left free, the detector takes "Niño" in Windows-1252 for Big5.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def printable(text: str) -> str:
    """Control characters but the newline are spelled out, so that a text can't steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Rounding never turns some into none, nor most into all."""
    return "under 1%" if 0 < share < 0.01 else f"{min(share, 0.99) if share < 1 else 1:.0%}"


def map_strings(value: Any, change: Callable[[str, Key], str], key: Key = ()) -> Any:
    """A copy of nested dicts and lists, with `change(text, key)` in place of each string."""
    if isinstance(value, dict):
        return {name: map_strings(inner, change, (*key, name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [map_strings(inner, change, (*key, position)) for position, inner in enumerate(value)]
    return change(value, key) if isinstance(value, str) else value


def without_fence(text: str) -> str:
    """For a file that was pasted from a chat with its Markdown fence. Lines keep their numbers."""
    return re.sub(r"(?s)\A(\s*)```\w* *(\n.*\n)```\s*\Z", r"\1\2", text)


def decode(data: bytes, path: Path, encoding: str | None = None, fix: str = "Save it as UTF-8") -> str:
    """A file's text as editors and spreadsheets save it, with \\n for every line end."""
    encoding = encoding or _detect(data, path, fix)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ConfigError(f"{path}: there is no text encoding {encoding!r}. {fix}.") from None
    except UnicodeDecodeError as error:
        line = _with_plain_line_ends(data[: error.start].decode(encoding, "ignore")).count("\n") + 1
        raise ConfigError(f"{path}:{line}: this is not {encoding} text. {fix}.") from None
    # Files that were joined keep a mark at each seam, and DOS tools end a file with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", _with_plain_line_ends(text)).rstrip("\x1a\0")
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise ConfigError(f"{path}:{line}: there is a zero byte, so this is not {encoding} text. {fix}.")
    return text


def _with_plain_line_ends(text: str) -> str:
    return re.sub("\r+\n|\r", "\n", text)


def _detect(data: bytes, path: Path, fix: str) -> str:
    from charset_normalizer import from_bytes  # every process imports this module, and few read a file

    # At any finite threshold it rejects some valid UTF-8 that is rich in symbols.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # It ranks by how much each reading looks like prose, which puts "√2 ≈ 1.41" in UTF-8 below its garbled form.
    match = min(matches, key=lambda each: ("\0" in str(each).rstrip("\0"), each.encoding != "utf_8"), default=None)
    if match is None:
        raise ConfigError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. {fix}.")
    if match.encoding != "utf_8" and not match.bom:
        logger.warning("{} is read as {}, which is a guess. If that is wrong: {}.", path, match.encoding, fix)
    return match.encoding
