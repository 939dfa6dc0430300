"""TOML, with Windows paths and what word processors do to it, and the line on which a key stands."""

import bisect
import re
import tomllib
from pathlib import Path
from typing import Any

from contracts.config.schema import Key, dotted, holds, value_at
from inflight_common.errors import ConfigError
from inflight_common.text import map_strings, without_fence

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
    r"(?:(?<![\w-])(?:path|\w+_(?:path|dir|file)|chat_template|python)"
    r"|model(?:\][^[]*\n\s*|\.|\s*=\s*\{\s*)name)\s*=\s*\Z"
)
_VALID_ESCAPE = re.compile(r'\\(?:["\\nrt]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})')

_OUR_PATHS = re.compile(
    r"output_dir|model\.(name|chat_template)|(inference\.vllm|orchestrator\.(eval\.)?env\.\d+\.venv)\.python"
)
_OUR_ARGS_PATHS = re.compile(r"orchestrator\.(eval\.)?env\.\d+\.args\.(held_out_)?path")
_ENVS_WITH_PATHS = ("qa", "harbor", "nemo-gym", "verifiers-server", "verl")
_IN_NO_PATH = re.compile(r'[<>"|]|\{[{%]')
# In "runs\test", TOML has read a tab.
_AS_SLASHES = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})
_BACKSLASH_FIX = "Put the text in 'single quotes', or double each backslash"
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


def parse_toml(text: str, path: Path, table: Key = ()) -> tuple[dict[str, Any], str]:
    """The values, and the text that they were parsed from. `table` is where in the config the file's keys go."""

    def as_meant(value: str, key: Key) -> str:
        if _is_our_path(table, key, values) and not _IN_NO_PATH.search(value):
            return value.replace("\\\\", "\\").translate(_AS_SLASHES)
        # Whoever writes "\boxed" or "\frac" means no backspace or form feed, and whoever does gives its number.
        for char, escape in (("\b", r"\b"), ("\f", r"\f")):
            if char in value and rf"\u{ord(char):04x}" not in text.lower().replace(r"\u0000", r"\u"):
                raise ConfigError(
                    f"{path}:{line_of(key, text)}: between double quotes, {escape} is not a backslash and a letter. "
                    f"{_BACKSLASH_FIX}."
                )
        return value

    try:
        try:
            values = tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            values = tomllib.loads(text := _repaired(text))
        return map_strings(values, as_meant), text
    except (ValueError, RecursionError) as error:
        cause, _, where = str(error).partition(" (at ")
        lines = text.rstrip().split("\n")
        number = min(int(found[1]), len(lines)) if (found := re.match(r"line (\d+)", where)) else len(lines)
        line = lines[number - 1][:200]
        fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, line)), "Check its quotes and brackets")
        if re.search("twice|overwrite|immutable|redefine", cause):
            fix = "Give each key and [table] once. Each environment has its own [[orchestrator.env]], in two brackets"
        elif re.search("Unescaped|hex value", cause):
            fix = _BACKSLASH_FIX
        if isinstance(error, RecursionError) or not where:
            raise ConfigError(f"{path} holds a value that is too long or nested too deeply. Correct it.") from None
        raise ConfigError(f"{path}:{number}: this is not valid TOML ({cause:.100}). {fix}.") from None


def line_of(key: Key, text: str) -> int:
    """The line of valid TOML that first gives a key. The parser itself finds it, in ever shorter starts of the text."""
    text += "\n"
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


def _is_our_path(table: Key, key: Key, values: dict[str, Any]) -> bool:
    """The `args` of other environments are not ours to interpret."""
    if _OUR_ARGS_PATHS.fullmatch(dotted((*table, *key))):
        return value_at(values, key[:-2]).get("id") in _ENVS_WITH_PATHS
    return bool(_OUR_PATHS.fullmatch(dotted((*table, *key))))


def _repaired(text: str) -> str:
    """For invalid TOML only: plain quotes, spaces and minus signs, and slashes in a path such as "C:\\Users"."""

    def repaired(token: re.Match[str]) -> str:
        word = token[0]
        if token["curly"]:
            quote = '"' if word[0] in _OPEN else "'"
            word = quote + word[1:-1] + quote
        is_invalid = word[0] == '"' and "\\" in _VALID_ESCAPE.sub("", word) and not _IN_NO_PATH.search(word.strip('"'))
        if is_invalid and "\n" not in word and _BEFORE_PATH.search(text[max(0, token.start() - 1000) : token.start()]):
            return re.sub(r'\\\\|\\(?!"|u[0-9a-fA-F]{4})', "/", word)
        return _PLAIN_MARKS.get(word, word)

    text = without_fence(text)
    return _TOKEN.sub(repaired, text)
