"""Every spelling of the right value passes, and no part of a value, other value or hedge does."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from inflight_grading.values import states_value

pytestmark = [pytest.mark.xdist_group("grading"), pytest.mark.quick]  # they share the parser's process
examples = settings(max_examples=150, deadline=None, derandomize=True)
GRADERS = st.sampled_from([{}, {"decimal_mark": "."}])  # math, and number
RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
UNITS = ["", "", r" \text{ cm}^2", r"\,\mathrm{m/s^2}", " apples", " kg", " cm²", r"^\circ"]
FRAMES = [
    "{}",
    r"\boxed{{{}}}",
    r"First 3, then 11. So $x = \boxed{{{}}}$, in 2 steps.",
    r"I had \boxed{{-13}}, which was a slip. It is \[ \boxed{{{}}} \]",
    "After 4 tries we get ${}$.",
    r"**Answer:** \( {} \)" + "\nIt took 4 tries.",
    "2 and 9 are given.\nThe result is **{}**.",
    "<answer>{}</answer>",
    "3 + 4 = 7\n#### {}",
]
HEDGES = [
    "{} or {}",
    "It is {}, or maybe {}.",
    "The answer is {}. Or perhaps it is {}.",
    "${}$, but it could be ${}$",
    "{} (or {})",
    "between {} and {}",
    "{}, {}",
    r"\boxed{{{}}} or \boxed{{{}}}",
    "\\boxed{{{}}}\n\\boxed{{{}}}",
    r"\boxed{{{}}}, or possibly {}",
    r"\boxed{{{}}}, unless it is {}",
    r"\boxed{{{}, {}}}",
    r"\boxed{{{} \text{{ or }} {}}}",
    r"\boxed{{{} \text{{ (maybe {})}}}}",
    "<answer>{}</answer> or <answer>{}</answer>",
]
# A whole that is not the value {} itself, for values from 2.
WHOLES = [
    *(
        r"{}\sqrt{{3}}",
        r"\sqrt{{{}}}",
        r"{}\pi",
        "{}x",
        "x + {}",
        "x^{{{}}}",
        "x^{}",
        "x > {}",
        r"\frac{{1}}{{{}}}",
        "-{}",
    ),
    *("1/{}", "{}/7", "0.{}", "{}.5", r"{} \times 10^{{3}}", r"1 \text{{ cm}}^{}", "{} million", r"{}\text{{ thirds}}"),
    *("(1, {})", "{} or more", "not {}", "more than {}", "B{}", r"{} \pm 1", r"\log {}", "1 hour {} minutes", "{}i"),
]


def passes(reply, reference, **grader):
    return states_value(reply, reference, **grader).result()


@st.composite
def values(draw):
    digits = draw(st.integers(-(10**9), 10**9))
    scale = draw(st.sampled_from([1, 1, 10, 1000, 3, 7, 16, 10**25, Fraction(1, 10**20)]))
    return Fraction(digits) / scale


def spellings(value):
    sign, top, bottom = "-" * (value < 0), abs(value.numerator), value.denominator
    forms = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{2 * top}}}{{{2 * bottom}}}"]
    if top > bottom > 1:
        forms += [rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}", f"{top // bottom} {top % bottom}/{bottom}"]
    if 10**25 % bottom == 0:
        decimal = (Decimal(top) / bottom).normalize()
        whole, point, places = f"{decimal:,f}".partition(".")
        forms += [whole.replace(",", mark) + point + places for mark in ("", ",", " ", r"\,", "{,}", r",\!", "\u202f")]
        forms += [f"{decimal:f}{'' if point else '.'}00", f"{decimal:e}", rf"\mathbf{{{decimal:f}}}"]
        lead, power = f"{decimal:e}".replace("+", "").split("e")
        forms += [rf"{lead} \times 10^{{{power}}}", f"{lead} x 10^{power}", f"{lead}\xd710{power.translate(RAISED)}"]
    return [minus + form for form in forms for minus in {sign, sign and "\u2212"}]


def spelled(draw, value):
    return draw(st.sampled_from(sorted(spellings(value))))


@examples
@given(st.data(), values(), st.sampled_from(FRAMES), st.sampled_from(UNITS), GRADERS)
def test_every_spelling_of_the_value_passes(data, value, frame, unit, grader):
    assert passes(frame.format(spelled(data.draw, value) + unit), spelled(data.draw, value), **grader)


@examples
@given(st.data(), values(), st.sampled_from(FRAMES), st.sampled_from(UNITS), GRADERS)
def test_no_other_value_passes_however_near_or_small(data, value, frame, unit, grader):
    near = [-value, value * 10, value + 1, value * Fraction(10_001, 10_000), Fraction(0), Fraction(2), Fraction(4)]
    other = data.draw(st.sampled_from(near) | values())
    assume(abs(other - value) > abs(value) / 10**5 or (other != value and other.denominator == value.denominator == 1))
    assert not passes(frame.format(spelled(data.draw, value) + unit), spelled(data.draw, other), **grader)


@examples
@given(st.data(), values(), values(), st.sampled_from(HEDGES), GRADERS)
def test_a_hedge_passes_for_neither_of_its_values(data, first, second, hedge, grader):
    assume(abs(first - second) > abs(first) / 10**5)
    reply = hedge.format(spelled(data.draw, first), spelled(data.draw, second))
    assert not passes(reply, str(first), **grader)
    assert not passes(reply, str(second), **grader)


@examples
@given(st.integers(2, 9), st.sampled_from(WHOLES), st.sampled_from(["{}", r"\boxed{{{}}}", "So it is {}."]), GRADERS)
def test_no_part_of_a_value_passes(part, whole, frame, grader):
    assert not passes(frame.format(whole.format(part)), str(part), **grader)


@examples
@given(
    st.lists(st.sampled_from([*"{}()[]^_$\\=,.%!|/- 01x\n", r"\frac", r"\boxed{", r"\text{", r"\sqrt", "or"])), GRADERS
)
def test_a_reply_that_cannot_be_parsed_is_wrong_and_no_failure(pieces, grader):
    assert not passes("".join(pieces), "987.6", **grader)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            r"\frac13",
            ["0.333333", r"0.\overline{3}", r"1/3 \approx 0.33", "⅓"],
            ["0.33", "0.333", "0.333343", "1/3 = 5"],
        ),
        (r"\frac{1}{3} \cdot 10^{-20}", ["3.33333e-21"], ["3.3e-21", "0", "3.33333e-22"]),
        ("10^{18}", ["1e18"], ["10^{18} + 1", "1000000000000000000.5"]),
        (r"\sqrt{2} \cdot 10^{-20}", [r"\frac{2}{\sqrt2 \cdot 10^{20}}"], [r"\sqrt{3} \cdot 10^{-20}"]),
        (r"2\sqrt{3}", [r"\sqrt{12}", "2√3", "2*sqrt(3)", "3.464102"], ["2", r"\sqrt{3}", r"2\sqrt{3} + 10^{-70}"]),
        ("6", ["2(3)", "3!", r"\binom{4}{2}", "x = 2 + 4 = 6"], ["2 4", "1(5)", "5 = 6", r"\gcd(12, 18)", "6 t"]),
        ("0", [r"\sin \pi", "-0.0"], ["10^{-40}", r"\frac{0}{0}"]),
        ("x^2 + 2x + 1", ["(x+1)^2", "y = (1+x)^2"], ["(x-1)^2", "(X+1)^2", "(x+1)^2 + 0.0000001", "1"]),
        ("x = 3", ["3", "x = 6/2"], ["y = 3", "2x = 6"]),
        ("y = 2x + 1", ["2x + 1", "2x - y + 1 = 0"], ["y = 2x", "1"]),
        ("2x + y = 1", ["y = 1 - 2x", "y + 2x = 1", "-2x - y = -1"], ["1", "2x - y = 1"]),
        (r"2 \log_2 3", [r"2 \log_2 3", r"\log_2 9"], [r"\log_2 3", "3"]),
        (r"\emptyset", [r"\varnothing"], ["0"]),
        ("-2, 3", ["3, -2", r"x = 3 \text{ or } x = -2", r"\{-2, 3\}"], ["3", "-2, 3, 4"]),
        (r"1 \pm \sqrt{2}", [r"1 - \sqrt2, 1 + \sqrt2"], [r"1 + \sqrt2"]),
        ("(1, 250)", [r"\left(1,250\right)", "x = 1, y = 250"], ["(250, 1)", "1250", "[1, 250]"]),
        ("x = 1, y = 2", ["y = 2, x = 1", "(1, 2)"], ["x = 2, y = 1", "2, 1"]),
        ("(-2, 2]", [r"-2 < x \le 2", r"x \in (-2, 2]"], ["[-2, 2]", "(-2, 2)"]),
        ("x < 2", ["2 > x", r"(-\infty, 2)"], [r"x \le 2", "2x < 4", "y < 2", "2"]),
        (r"(0, 1) \cup (2, \infty)", [r"(2, \infty) \cup (0, 1)"], ["(0, 1)"]),
        (
            r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}",
            [r"\begin{bmatrix} 0.5 \\ 3 \end{bmatrix}"],
            [r"\begin{pmatrix} 3 \\ 1/2 \end{pmatrix}"],
        ),
        ("1 - i", [r"1 + \frac{1}{i}"], ["1 + i", "1"]),
        (r"5 \text{ cm}", ["5", r"5\,\mathrm{cm}"], [r"5 \text{ m}", r"5 \text{ cm}^2"]),
        (r"50\%", ["0.5", "50", r"50 \text{ percent}"], [r"0.5\%"]),
        ("101_2", ["101_{2}", "101"], ["101_3"]),
        (r"\text{Listen}", ["listen", r"\textbf{Listen}"], ["silent", "listen or not"]),
        (r"\unknown{3}", [r"\unknown {3}"], ["3"]),
    ],
)
def test_formulas(reference, right, wrong):
    verdicts = {given: passes(rf"\boxed{{{given}}}", reference) for given in [*right, *wrong]}
    assert verdicts == {**dict.fromkeys(right, True), **dict.fromkeys(wrong, False)}


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "391",
            ["17 * 23 = 391", "It's 391!", "(that makes 391)", "答案是391。"],
            ["17 * 23", "400 - 9", r"\boxed{391"],
        ),
        ("1024", [r"\boxed{2^{10}}", "$1,024/month"], [r"\boxed{1000 + 24}"]),
        ("0.5", [r"\boxed{\frac12} or 0.5", "1/2, or 50%", "½"], ["0.5%", "0.5 is not the answer"]),
        ("-1500000", ["negative 1.5 million", "-$1,500,000.00"], ["1.5 million", "-1.5"]),
        (
            "7",
            ["The answer is 5. Wait, it's 7.", "Step 3: 7", "9 - 2 is 7"],
            ["The answer is 7. Wait, it's 5.", "5 to 7"],
        ),
        ("1/3", ["2/6"], ["0.333333"]),
        (
            "18",
            ["12 hens + 6 hens = 18 hens", "3 days x $6 = $18.", "The answer is 9 bags * 2 = 18 bags", "It weighs 18g"],
            ["18 hens + 6 hens = 24 hens", "6 hens + 18 hens", "5 or 12 hens + 6 hens = 18 hens"],
        ),
        (
            "18",
            [r"\boxed{{18}}", '{"answer": 18}', "\u2705 18", r"- \boxed{18}", r"\boxed{18}^\circ"],
            [r"\sqrt{\boxed{18}}", r"-\boxed{18}", r"\boxed{18}/5", r"\boxed{18 \text{ Millions}}"],
        ),
    ],
)
def test_a_plain_number_in_prose(reference, right, wrong):
    verdicts = {reply: passes(reply, reference, decimal_mark=".") for reply in [*right, *wrong]}
    assert verdicts == {**dict.fromkeys(right, True), **dict.fromkeys(wrong, False)}


def test_several_boxes_make_a_list():
    assert passes(r"So $x = \boxed{3}$ or $x = \boxed{-2}$.", "-2, 3")
    assert not passes(r"So $x = \boxed{3}$ or $x = \boxed{-2}$.", "-2")
