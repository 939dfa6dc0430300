"""Brings the many spellings of a value to one that a parser reads whole, and takes its name and its unit off it."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

MOST_CHARACTERS = 1000
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
ALTERS_A_NUMBER = r"squared|cubed|factorial|halves|thirds?|fourths|fifths|tenths|hundredths|thousandths"

_TEXT = "\ue000"  # stands before a word that was set as text, and so is no product of variables
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\xb7\u22c5", r"\cdot ")
    | dict.fromkeys("€£¥₹`", "")
    | {"\xd7": r"\times ", "\xf7": "/", "\u2044": "/", "\u03c0": r"\pi ", "\u221e": r"\infty ", "\u222a": r"\cup "}
    | {"\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\xb1": r"\pm ", "\u2248": "=", "\u2019": "'"}
)


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _as_text(styled: re.Match[str]) -> str:
    return " " + re.sub(r"(?<![\w\\.])(?![ei]\b)(?=[^\W\d])", _TEXT, styled[1])


def _repeating(found: re.Match[str]) -> str:
    whole, fixed, period = found.groups()
    value = Fraction(f"{whole or 0}.{fixed or 0}") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?<=[\w)])\*\*(?=[-\w(])", "^"),
    (r"(?<!\\)\\[][()]|\\?\$|\*\*|\\(?:left|right|displaystyle)(?![a-z])", ""),
    (r",\\! ?", "{,}"),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|~", " "),
    (r"\\(?:mathbf|boldsymbol|bm) ?\{([^{}]*)\}", r"\1"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\xb0|\\degree", f" {_TEXT}degrees "),
    (r"\\(?:text\w*|mathrm|mathit|mbox) ?\{([^{}]*)\}", _as_text),
    (rf",? ?{_TEXT}?(?<![a-zA-Z\\])(?:and|or)\b", ", "),
    (rf"(?ai) *{_TEXT}?(?<![a-z])({'|'.join(SCALES)})s?\b", lambda found: rf"\times 10^{{{SCALES[found[1].lower()]}}}"),
    (rf"\\%|{_TEXT}?\bper ?cent\b", "%"),
    (r"\\approx|\\in(?![a-z])", "="),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<=\\log)_(\d+)(?= )", r"_{\1}"),
    (r"\\varnothing|\u2205", r"\\emptyset"),
    (r"\A\{([^{}]*)\}\Z", r"\1"),
    (r"(?<![a-zA-Z\\])pi\b", r"\\pi"),
    (r"\u221a ?(?:([\d.]+|\w)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"(?<=\d) *(?:x|\*|\\cdot) *(?=10 ?\^)", r"\\times "),
    (r"\^ ?([-+]?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating),
    (r"(?<![\d./])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"\s+", " "),
]
_NUMERAL = re.compile(r"(?<![\d.])(?:\d{1,3}(?:[ ']\d{3})+(?!\d)|\d+|(?=\.\d))(?:(?:[.,]|\{,\})\d+)*")
_BRACKET_OR = r"[][(){{}}]|{}"

# Two letters or fewer may as well be variables, so only these are units. One that touches its number has two.
_SHORT_UNIT = (
    r"[mk]ph|[kcmn\u03bc]m|[km]g|(?<=\d\d)g|m[lLs]|ft|in|yd|mi|lbs?|oz|hrs?|[kMG]?Hz|k?Pa|k[WJN]|eV|[kMGT]B"
    r"|st|nd|rd|th|[ap]m"
)
_UNIT_WORD = rf"(?:{_TEXT}[^\W\d][\w.'-]*+|(?<=[ /])(?:[a-zA-Z]{{3,}}+|[mgshlLNJWVKACF])|{_SHORT_UNIT})(?![a-zA-Z])"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})!])|(?<=\\pi))(?: ?%|(?<=\d)_\{{?\d+\}}?|(?: ?(?:/|\\cdot)? ?{_UNIT_WORD}(?: ?\^\{{-?\d\}})?)++)\Z"
)
_NO_UNIT = re.compile(
    rf"\A\W*(?:{ALTERS_A_NUMBER})|\d(?!\}})|\b(?:not|no|maybe|perhaps|possibly|wrong|least|most|than|plus|minus|half"
    r"|one|two|three|four|five|six|seven|eight|nine|ten)\b",
    re.IGNORECASE,
)
_PLAIN = re.compile(
    r"(?P<sign>[-+]?)(?:(?P<whole>\d+)?\\frac\{(?P<top>-?[\d.]+)\}\{(?P<bottom>[\d.]+)\}"
    r"|(?P<decimal>[\d.]+(?:[eE][-+]?\d{1,3})?)(?:/(?P<divisor>\d+)|\\times10\^\{(?P<power>[-+]?\d{1,3})\})?)"
)


class Term(NamedTuple):
    """One item of a list, such as x = 1/2 = 0.5 m."""

    left: str  # of its first equals sign: x
    previous: str  # what stands before its last: 1/2
    value: str  # 0.5
    unit: str  # m; also a per cent sign, or a number's base


def read_terms(text: str, decimal_marks: str = ".") -> list[Term]:
    """A numeral is read with the first of `decimal_marks` that fits it. Text that is too long has no terms."""
    if len(text) > MOST_CHARACTERS:
        return []
    text = _respelled(text)
    in_brackets = decimal_marks == "." and bool(re.search(r"[(\[]|\\\{", text))  # (1,250) is a pair
    text = _NUMERAL.sub(lambda numeral: _ungrouped(numeral[0], decimal_marks, in_brackets), text)
    items = _split(text, "[,;]")
    if len(items) == 1 and (listed := re.fullmatch(r"(?:\w ?= ?)?\\\{((?:(?!\\\{).)+)\\\}", text)):
        items = _split(listed[1], "[,;]")
    signs = [(r"\\pm(?![a-z])", "+"), (r"\\pm(?![a-z])", "-")]
    return [_term(each) for item in items if item for each in dict.fromkeys(re.sub(*sign, item) for sign in signs)]


def coordinates(term: Term) -> list[Term]:
    """The items of a tuple, and none of any other value."""
    inside = re.fullmatch(r"\(([^()]*,[^()]*)\)", term.value)
    return [_term(item) for item in _split(inside[1], ",")] if inside else []


def plain_number(value: str) -> Fraction | None:
    """A decimal, a fraction or a multiple of a power of ten. These need no algebra."""
    if re.search(r"\d \d|[eE][-+]? | [eE]", value) or not (found := _PLAIN.fullmatch(value.replace(" ", ""))):
        return None
    try:
        size = Fraction(found["decimal"] or found["top"]) / Fraction(found["divisor"] or found["bottom"] or 1)
    except (ValueError, ZeroDivisionError):
        return None
    size = (size + int(found["whole"] or 0)) * Fraction(10) ** int(found["power"] or 0)
    return -size if found["sign"] == "-" else size


def has_variables(value: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])(?!(?<=\d)[eE][-+]?\d)[a-zA-Z]", value))


def _respelled(text: str) -> str:
    # Before NFKC, which makes 102 of 10² and 11/2 of 1½.
    text = re.sub("[\u2070\xb9\xb2\xb3\u2074-\u207b]+", lambda raised: f"^{{{_nfkc(raised[0])}}}", text)
    text = re.sub("[\xbc-\xbe\u2150-\u215e]", lambda part: r"\frac{%s}{%s}" % (*_nfkc(part[0]).split("\u2044"),), text)  # noqa: UP031
    text = " ".join(_nfkc(text).translate(_SYMBOLS).split())
    for spelling, usual in _SPELLINGS:
        text = re.sub(spelling, usual, text)
    return text.strip().removesuffix(".").strip()


def _ungrouped(numeral: str, decimal_marks: str, in_brackets: bool) -> str:
    if "{,}" in numeral:
        numeral, decimal_marks = numeral.replace("{,}", ","), decimal_marks + ","
    elif in_brackets and "," in numeral:
        return numeral.replace(",", ", ")
    for mark in decimal_marks:
        whole, _, decimals = numeral.partition(mark)
        if re.fullmatch(r"\d*", decimals) and re.fullmatch(r"\d*|[1-9]\d{0,2}(\D)\d{3}(\1\d{3})*", whole):
            return (re.sub(r"\D", "", whole) or "0") + (f".{decimals}" if decimals else "")
    return numeral.replace(",", ", ") if "." in decimal_marks else ""


def _split(text: str, separator: str) -> list[str]:
    """At those separators that stand outside all brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(_BRACKET_OR.format(separator), text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if not depth and token[0] not in "([{)]}":
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def _term(item: str) -> Term:
    *before, value = _split(item, "(?<![<>!])=")
    unit = ""
    if found := _UNIT.search(value):
        words, number = found[0].replace(_TEXT, " "), value[: found.start()]
        is_set_apart = _TEXT in found[0] or not has_variables(number)
        if is_set_apart and (words.startswith("_") or not _NO_UNIT.search(words)):
            value, unit = number, re.sub(r"(?<=[a-z]{2})s\b|[ .{}]|\\cdot", "", words)
    left, previous = (before[0], before[-1]) if before else ("", "")
    left, previous, value = (part.replace(_TEXT, "").strip() for part in (left, previous, value))
    return Term(left, previous, value, unit)
