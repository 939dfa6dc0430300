"""Whether two lists of terms state the same. Plain numbers are compared here, and all else by `algebra`."""

import re
from dataclasses import dataclass
from decimal import Context
from fractions import Fraction

from inflight_grading.notation import Term, coordinates, plain_number

_FEWEST_DIGITS = 6  # of a decimal that may stand for a value whose digits never end
_DIGITS = Context(prec=40)
_ENDLESS = 30


@dataclass(frozen=True)
class Comparison:
    tolerance: float = 0  # relative
    numbers_only: bool = False  # no sum is worked out for the reply, and no decimal stands for a fraction

    def number(self, value: str) -> Fraction | None:
        return plain_number(value)

    def same_value(self, wanted: str, given: str, scale: Fraction) -> bool:
        """Whether `wanted` is `scale` times `given`."""
        first, second = self.number(wanted), self.number(given)
        return first is not None and second is not None and self.same_number(first, second * scale)

    def same_equation(self, wanted: Term, given: Term) -> bool:
        return wanted.left == given.left and self._same_right_side(wanted, given)

    def same_number(self, wanted: Fraction, given: Fraction) -> bool:
        if abs(given - wanted) <= Fraction(str(self.tolerance)) * abs(wanted):
            return True
        return not self.numbers_only and (_stands_for(given, wanted) or _stands_for(wanted, given))

    def same_terms(self, wanted: list[Term], given: list[Term]) -> bool:
        """A list is a set, so a reply that adds a second guess is wrong, and one that respells its value is not."""
        in_order = len({term.left for term in wanted}) > 1 and not all(term.left for term in given)
        if len(wanted) == 1 and len(given) > 1 and coordinates(wanted[0]):
            wanted, in_order = coordinates(wanted[0]), True
        elif in_order and len(given) == 1:
            given = coordinates(given[0])
        if in_order:
            return len(wanted) == len(given) and all(map(self._same_term, wanted, given))
        return (
            bool(wanted and given)
            and all(any(self._same_term(term, other) for term in wanted) for other in given)
            and all(any(self._same_term(term, other) for other in given) for term in wanted)
        )

    def _same_term(self, wanted: Term, given: Term) -> bool:
        if wanted.unit and given.unit and wanted.unit != given.unit:
            return False
        if wanted.left and self.number(wanted.left) is None:
            if given.left and self.number(given.left) is None:
                return self.same_equation(wanted, given)
            if re.search(r"[-+^]|\A\d", wanted.left):  # the 1 of 2x + y = 1 is a mere part
                return False
        return self._same_right_side(wanted, given)

    def _same_right_side(self, wanted: Term, given: Term) -> bool:
        last, previous = self.number(given.value), self.number(given.previous)
        if last is not None and previous is not None and given.unit != "%":
            if not (last == previous or _is_rounded(last, previous)):  # 5 = 7 is two guesses
                return False
            if self.same_value(wanted.value, given.previous, Fraction(1)) and not self.numbers_only:
                return True
        if (wanted.unit == "%") == (given.unit == "%"):
            return self.same_value(wanted.value, given.value, Fraction(1))
        # 50% is 0.5, and the answer 50 to "what percentage". But 0.5% is not the answer 0.5.
        percent, scale = (last, Fraction(1, 100)) if given.unit == "%" else (self.number(wanted.value), Fraction(100))
        scales = [scale, Fraction(1)] if percent is not None and abs(percent) >= 1 else [scale]
        return any(self.same_value(wanted.value, given.value, each) for each in scales)


def _digits(number: Fraction) -> tuple[int, int]:
    """How many significant digits it has, and the power of ten of the last."""
    _, digits, exponent = _DIGITS.divide(number.numerator, number.denominator).normalize(_DIGITS).as_tuple()
    return len(digits), int(exponent)


def _is_rounded(decimal: Fraction, exact: Fraction) -> bool:
    return abs(decimal - exact) < Fraction(10) ** min(0, _digits(decimal)[1])


def _stands_for(decimal: Fraction, exact: Fraction) -> bool:
    """As 0.333333 does for 1/3, at any order of magnitude."""
    if 1 in (decimal.denominator, exact.denominator):
        return False
    return _FEWEST_DIGITS <= _digits(decimal)[0] < _ENDLESS < _digits(exact)[0] and _is_rounded(decimal, exact)
