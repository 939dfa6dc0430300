"""Parses LaTeX with math-verify's parser, and compares with sympy. Run it only through `bounded`.

math-verify's own `parse` falls back on any number inside a formula, and its `verify` rounds to six decimal places.
"""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

from inflight_grading.comparison import Comparison
from inflight_grading.notation import Term

_DIGITS = 60
_NORMALIZATION = NormalizationConfig(basic_latex=True, malformed_operators=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
# sympy would work these out, so a reply could be right by repeating its question.
_UNWORKED = re.compile(
    r"\\(?:sum|prod|int|lim|[bp]?mod|gcd|lcm|det|max|min|lfloor|lceil|floor|ceil|operatorname|partial)(?![a-z])"
    r"|\\frac\{d|vmatrix"
)


def same(wanted: list[list[str]], given: list[list[str]], tolerance: float, numbers_only: bool) -> bool:
    first, second = ([Term(*term) for term in terms] for terms in (wanted, given))
    try:
        return Algebra(tolerance, numbers_only).same_terms(first, second)
    except MemoryError:
        raise
    except Exception:  # sympy raises what it likes at a formula that means nothing
        return False


class Algebra(Comparison):
    def number(self, value: str) -> Fraction | None:
        plain = super().number(value)
        return _fraction(_parse(value)) if plain is None else plain

    def same_value(self, wanted: str, given: str, scale: Fraction) -> bool:
        if scale == 1 and wanted.replace(" ", "") == given.replace(" ", "") and not re.search(r"\d \d", given):
            return True  # even if it can't be parsed
        first, second = _parse(wanted), _parse(given)
        if first is None or second is None or {*_UNWORKED.findall(given)} - {*_UNWORKED.findall(wanted)}:
            return False
        if self.numbers_only and not _is_one_number(second):
            return False
        return self._same(first, second if scale == 1 else second * sympy.Rational(scale))

    def same_equation(self, wanted: Term, given: Term) -> bool:
        if self.same_value(wanted.left, given.left, Fraction(1)):
            return self._same_right_side(wanted, given)
        return self.same_value(f"{wanted.left} = {wanted.value}", f"{given.left} = {given.value}", Fraction(1))

    def _same(self, wanted: Any, given: Any) -> bool:
        both = (wanted, given)
        if all(getattr(each, "is_Matrix", False) for each in both):
            wanted, given = (sympy.Matrix(each.doit()) for each in both)
            return bool(wanted.shape == given.shape) and self._in_order(list(wanted), list(given))
        if all(isinstance(each, sympy.Expr) for each in both):
            return self._same_expression(_exact(wanted), _exact(given))
        if all(isinstance(each, sympy.Tuple) for each in both):
            return self._in_order(wanted.args, given.args)
        if all(isinstance(each, sympy.Interval) for each in both):
            return bool(wanted.args[2:] == given.args[2:]) and self._in_order(wanted.args[:2], given.args[:2])
        if any(all(isinstance(each, kind) for each in both) for kind in (sympy.FiniteSet, sympy.Union, sympy.And)):
            matches = [[self._same(one, other) for other in given.args] for one in wanted.args]
            return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))
        if all(isinstance(each, sympy.Rel) for each in both) and not _is_solved(wanted):
            return _same_relation(_exact(wanted), _exact(given))
        if all(isinstance(each, sympy.Set) or _is_solved(each) for each in both):
            if not any(isinstance(each, sympy.Set) for each in both) and wanted.free_symbols != given.free_symbols:
                return False
            wanted, given = (_exact(each if isinstance(each, sympy.Set) else each.as_set()) for each in both)
            return bool(wanted == given or wanted.symmetric_difference(given).is_empty)
        return False

    def _in_order(self, wanted: Sequence[Any], given: Sequence[Any]) -> bool:
        return len(wanted) == len(given) and all(map(self._same, wanted, given))

    def _same_expression(self, wanted: Any, given: Any) -> bool:
        if given.has(sympy.nan, sympy.zoo) or wanted == given:
            return not given.has(sympy.nan, sympy.zoo)
        first, second = _fraction(wanted), _fraction(given)
        if first is not None and second is not None:
            if first != second and self.same_number(first, second):
                return True
            if abs(first - second) > abs(first) / 10 ** (_DIGITS // 2) and first:
                return False
        return bool((wanted - given).equals(0))


@lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    """None unless all of it is one formula."""
    if re.search(r"\d [\d.]|\\text|\\ldots|\\dots", latex):  # the parser would add 2 3 up, and skip the others
        return None
    if re.search(r"\d[eE][-+]?\d{5}", latex):  # it would write every digit out
        return None
    latex = re.sub(r"(?<=\d)e(?=[-+]?\d)", "E", latex)  # it knows only this spelling of 1e-3
    # It also takes 2(3) for a mixed number.
    latex = re.sub(r"((?<![_^\d])\d+|\)) ?(?=\(|\\[dt]?binom)|(\)) ?(?=\d|\\frac)", r"\1\2 \\cdot ", latex)
    try:
        return latex2sympy(latex, is_real=True, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION)
    except MemoryError:
        raise
    except Exception:  # it raises no narrower kind
        return None


def _exact(value: Any) -> Any:
    """Worked out, with decimals as the fractions that they spell, so that nothing is rounded."""
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)}
    return value.xreplace({**exact, sympy.Symbol("i", real=True): sympy.I}).doit()


def _fraction(value: Any) -> Fraction | None:
    """The value of a real constant. An irrational one gets more digits than any decimal that may stand for it."""
    if not isinstance(value, sympy.Expr) or value.is_Matrix or value.free_symbols:
        return None
    value = _exact(value)
    if not value.is_Rational and (value := value.evalf(_DIGITS)).is_Float:
        value = sympy.Rational(value)
    return Fraction(value.p, value.q) if value.is_Rational else None


def _is_one_number(value: Any) -> bool:
    """A numeral, a power, or one of those with a sign, a divisor or a power of ten. 17 * 23 is still a question."""
    if isinstance(value, sympy.Mul):
        factors = [
            each for each in value.args if each != -1 and not (each.is_Pow and (each.base == 10 or each.exp == -1))
        ]
        return len(factors) <= 1 and all(map(_is_one_number, value.args))
    return all(map(_is_one_number, value.args)) if isinstance(value, sympy.Pow) else isinstance(value, sympy.Number)


def _is_solved(value: Any) -> bool:
    """As x < 2 is, and 2x < 4 is not."""
    if isinstance(value, sympy.And):
        return len(value.free_symbols) == 1 and all(map(_is_solved, value.args))
    if not isinstance(value, sympy.Rel):
        return False
    return any(one.is_Symbol and not other.free_symbols for one, other in (value.args, value.args[::-1]))


def _same_relation(wanted: Any, given: Any) -> bool:
    """Whether one is a multiple of the other."""
    ratio = sympy.simplify((given.lhs - given.rhs) / (wanted.lhs - wanted.rhs))
    if not (ratio.is_number and ratio.is_nonzero):
        return False
    return bool(wanted.rel_op == (given if ratio.is_positive else given.reversed).rel_op)


if _parse("x^2") is None:  # another virtual environment may pin a parser with which every formula would be wrong
    raise ImportError("latex2sympy2-extended parses no formula. Install version 1.11 of it.")
