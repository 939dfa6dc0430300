"""Users' and models' text, on its way from a file or to a terminal."""

import codecs
import re
from pathlib import Path

from loguru import logger

from inflight_common.errors import ConfigError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def printable(text: str) -> str:
    """Control characters but the newline are spelled out, so that a text can't steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[:64:2].count(0), data[1:64:2].count(0)
    if max(even, odd) > 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    # Excel's plain CSV: accents stand singly or in pairs, and none is valid UTF-8. Other scripts make longer runs.
    if not data.isascii() and data.decode("utf-8", "ignore").isascii() and not re.search(rb"[\x80-\xff]{4}", data):
        logger.warning("{} is not UTF-8, and is read as Windows-1252. If that is wrong: {}.", path, fix)
        return "cp1252"
    return "utf-8"
