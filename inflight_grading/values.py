"""Whether a reply states the reference's value."""

import re
from concurrent.futures import Future

from inflight_grading import bounded
from inflight_grading.comparison import Comparison
from inflight_grading.marks import unstyled
from inflight_grading.notation import Term, has_variables, plain_number, read_terms
from inflight_grading.statement import stated_value


def states_value(
    reply: str, reference: str, *, tolerance: float = 0, decimal_mark: str | None = None, cpu_s: float | None = None
) -> Future[bool]:
    """A reply that can't be read is wrong. With a `decimal_mark`, the reply has to state one plain number."""
    stated = stated_value(reply, with_digits=bool(re.search(r"\d", reference)))
    marks = {None: ".", ".": ".,", ",": ",."}[decimal_mark]
    wanted, given = read_terms(reference, marks), read_terms(stated, marks)
    comparison = Comparison(tolerance, numbers_only=decimal_mark is not None)
    known: Future[bool] = Future()
    if _is_words(reference) or not (wanted and given):
        known.set_result(bool(_as_words(stated)) and _as_words(stated) == _as_words(reference))
    elif all(map(_is_plain, [*wanted, *given])) and not any(re.search(r"[-+]", term.left) for term in wanted):
        known.set_result(comparison.same_terms(wanted, given))
    elif comparison.numbers_only and any(has_variables(term.value) for term in given):
        known.set_result(False)
    else:
        arguments = wanted, given, tolerance, comparison.numbers_only
        return bounded.verdict("inflight_grading.algebra:same", *arguments, cpu_s=cpu_s)
    return known


def _is_plain(term: Term) -> bool:
    is_named = not term.previous or has_variables(term.previous)
    return plain_number(term.value) is not None and (is_named or plain_number(term.previous) is not None)


def _is_words(reference: str) -> bool:
    """As a product of variables, "listen" would equal "silent"."""
    text = reference.strip("$ ")
    return bool(re.fullmatch(r"\\text\w*\{[^{}\d]*\}|(?!pi\Z)[^\W\d_]{3,}(?: [^\W\d_]+)*", text))


def _as_words(text: str) -> str:
    return "".join(unstyled(text).split()).strip("$*().").casefold()
