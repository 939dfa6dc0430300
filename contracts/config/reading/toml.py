"""TOML as people save it, and the line on which a key stands."""

import bisect
import re
import tomllib
from pathlib import Path
from typing import Any

from contracts.config.schema import Key, holds
from inflight_common.errors import ConfigError

_OPEN, _CLOSE = "\u201c\u201d\u201e", '\u201c\u201d"'
_TOKEN = re.compile(
    r'(?P<long>"""(?:[^\\]|\\.)*?"{3,5}' + r"|'''.*?'{3,5})"
    r'|(?P<short>"(?:[^"\\\n]|\\[^\n])*+"' + r"|'[^'\n]*+')"
    rf"|(?P<curly>[{_OPEN}][^{_CLOSE}\n]*+[{_CLOSE}]|[\u2018\u2019][^\u2018\u2019'\n]*+[\u2018\u2019'])"
    r"|#[^\n]*+|(?P<mark>[][{}\n\xa0\u200b\u202f\u2013\u2212])",
    re.DOTALL,
)
_PLAIN_MARKS = {"\xa0": " ", "\u202f": " ", "\u200b": "", "\u2013": "-", "\u2212": "-"}
_BEFORE_PATH = re.compile(
    r"(?:(?<![\w-])(?:path|\w+_(?:path|dir|file)|(?P<or_code>chat_template|python))"
    r"|model(?:\][^[]*\n\s*|\.|\s*=\s*\{\s*)name)\s*=\s*\Z"
)
_IN_NO_PATH = re.compile(r'[<>"|\n]|\{[{%]')
_FILE_NAME = re.compile(r"\\[^\\(){}=]*(\.\w+|python\d*)\Z")
# \b and \f are valid, but whoever writes "\boxed" or "\frac" means no backspace or form feed.
_ESCAPE = re.compile(r'\\(?:["\\nrt\n ]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|(?P<stray>.))')
_FIXES = {
    r"^\s*(//|;)": "A comment starts with #",
    r"^\s*(-\s+)?[\w.-]+:(\s|$)|\{\s*\"?\w+\"?\s*:": "TOML has = where YAML and JSON have a colon",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in small letters",
    r"=\s*(None|null)\b": 'Leave the key out, or write "None"',
    r"=\s*-?(\d+,\d+|\.\d+)\s*(#|$)": "Write a number as 0.5 or 1000",
    r"=\s*(#|$)": "Give it a value, or remove the line",
    r"\{[^}]*$": "A table in braces must end on its line. For a long one, use a [header]",
    r"=\s*(?!true|false)[A-Za-z./~$]": 'Text needs quotes, as in name = "a"',
}


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    text = _mend(text, path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause, _, where = str(error).partition(" (at ")
        lines = text.rstrip().split("\n")
        number = min(int(found[1]), len(lines)) if (found := re.match(r"line (\d+)", where)) else len(lines)
        line = lines[number - 1][:200]
        fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, line)), "Check its quotes and brackets")
        if re.search("twice|overwrite|immutable|redefine", cause):
            fix = "Give each key and [table] once. Each environment has its own [[orchestrator.env]], in two brackets"
        if isinstance(error, RecursionError) or not where:
            raise ConfigError(f"{path} holds a value that is too long or nested too deeply. Correct it.") from None
        raise ConfigError(f"{path}:{number}: this is not valid TOML ({cause:.100}). {fix}.") from None


def line_of(key: Key, text: str) -> int:
    """The line of valid TOML that first gives a key. The parser itself finds it, in ever shorter starts of the text."""
    text = _mend(text, Path()) + "\n"
    ends, depth = [0], 0
    for token in _TOKEN.finditer(text):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token[0], 0)
        if token[0] == "\n" and not depth:
            ends.append(token.end())
    index = bisect.bisect_left(ends, True, 1, len(ends) - 1, key=lambda end: holds(tomllib.loads(text[:end]), key))
    start, end = ends[index - 1], ends[index]
    # A list may span lines.
    within = re.compile(rf"(?<![\w-]){re.escape(str(key[-1]))}[\"']?\s*=").search(text, start, end) if key else None
    return text.count("\n", 0, within.start() if within else start) + 1


def _mend(text: str, path: Path) -> str:
    """Undo what word processors do to quotes, spaces and minus signs, and what Windows does to paths."""

    def mended(token: re.Match[str]) -> str:
        word = token[0]
        if token["curly"]:
            quote = '"' if word[0] in _OPEN else "'"
            word = quote + word[1:-1] + quote
        if "\\" not in word or word.startswith("#"):
            return _PLAIN_MARKS.get(word, word)
        if _is_path(word, text[max(0, token.start() - 1000) : token.start()]):
            return re.sub(r'\\\\|\\(?!"|u[0-9a-fA-F]{4})', "/", word)
        if word[0] == '"' and (stray := next((each for each in _ESCAPE.finditer(word) if each["stray"]), None)):
            line = text.count("\n", 0, token.start() + stray.start()) + 1
            raise ConfigError(
                f"{path}:{line}: between double quotes, {stray[0]} is not a backslash and a letter. "
                "Put the text in 'single quotes', or double each backslash."
            )
        return word

    return _TOKEN.sub(mended, re.sub(r"(?s)\A(\s*)```\w* *(\n.*\n)```\s*\Z", r"\1\2", text))  # as pasted from a chat


def _is_path(quoted: str, before: str) -> bool:
    """An environment's `chat_template` or `python` may hold code, whose escapes mean what TOML says."""
    key, value = _BEFORE_PATH.search(before), quoted.strip(quoted[0])
    if not key or _IN_NO_PATH.search(value):
        return False
    is_invalid = quoted[0] == '"' and any(escape["stray"] for escape in _ESCAPE.finditer(value))
    return not key["or_code"] or is_invalid or bool(_FILE_NAME.search(value))
