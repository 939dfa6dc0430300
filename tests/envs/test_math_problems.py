import json
import math
import re
from collections import Counter
from fractions import Fraction
from functools import cache
from itertools import count
from random import Random

import numpy as np
import pytest
from math_problems.problems import FAMILIES

from orchestrator.worker.envs import discovery
from tests.envs.support import play, question

pytestmark = pytest.mark.quick


class ByOtherMeans:
    """Solves each family from the numbers in its question's text, by counting or by another method."""

    def power_tower(base, middle, top, modulus):
        value = base
        for _ in range(top):
            value = value**middle % modulus
        return value

    def remainders(floor, *rules):
        pairs = list(zip(rules[::2], rules[1::2], strict=True))
        return next(n for n in count(floor + 1) if all(n % modulus == rest for rest, modulus in pairs))

    def divisible_by_exactly(limit, exactly, *divisors):
        return sum(sum(n % divisor == 0 for divisor in divisors) == exactly for n in range(1, limit + 1))

    def dice(*numbers):
        sums = Counter([0])
        for faces in numbers[:-1]:
            sums = sum((Counter({s + face: n for s, n in sums.items()}) for face in range(1, faces + 1)), Counter())
        return Fraction(sums[numbers[-1]], sums.total())

    def lattice_paths(width, height, *closed):
        @cache
        def paths(x, y):
            if min(x, y) < 0 or (x, y) in zip(closed[::2], closed[1::2], strict=True):
                return 0
            return paths(x - 1, y) + paths(x, y - 1) if x or y else 1

        return paths(width, height)

    def power_sum(_cube, a, _square, b, c, power, *_):
        return round((np.roots([1, a, b, c]) ** power).sum().real)

    def divisor_sum(number, factor):
        small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
        return sum(d for d in {*small, *(number // d for d in small)} if d % factor == 0)

    def cevian(ab, ac, bc, near, far):
        x = Fraction(ab**2 + bc**2 - ac**2, 2 * bc)  # of A, with B at the origin and C on the axis
        return (x - Fraction(bc * near, near + far)) ** 2 + ab**2 - x**2

    def trailing_zeros(number, base):
        value, zeros = math.factorial(number), 0
        while value % base == 0:
            value, zeros = value // base, zeros + 1
        return zeros

    def floor_sum(first, last, top, bottom):
        return sum(top * k // bottom for k in range(first, last + 1))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("level", [1, 2, 3])
def test_answers_agree_with_another_method(family, level):
    rng = Random(level)
    for _ in range(25):
        text, answer = family(rng, level)
        assert answer == getattr(ByOtherMeans, family.__name__)(*map(int, re.findall(r"-?\d+", text))), text


@pytest.fixture(scope="module")
def env():
    return discovery.load("math-problems", {"train": 300, "held_out": 300, "level": 1})


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("So it is $\\boxed{\\dfrac{6}{8}}$.", "3/4", 1),
        ("\\boxed{0.75}", "3/4", 1),
        ("\\boxed{1,296}", "1296", 1),
        ("<think>\\boxed{5}</think> \\boxed{-2^{3}}", "-8", 1),
        ("\\boxed{\\frac{4}{3}}", "3/4", 0),
        ("\\boxed{7} or \\boxed{8}", "7", 0),
        ("\\boxed{7} or \\boxed{8}", "8", 0),
        ("\\boxed{7, 8}", "7", 0),
        ("\\boxed{7\\,250}", "7250", 1),
        ("\\boxed{0.000001}", "1/777600", 0),
        ("\\boxed{\\sum_{k=1}^{4} \\lfloor \\frac{3k}{2} \\rfloor}", "14", 0),
        ("<think>It may be \\boxed{7}", "7", 0),
        ("\\boxed{7", "7", 0),
        ("\\boxed{}", "7", 0),
        ("\\boxed{\\what{}}", "7", 0),
        ("7", "7", 0),
    ],
)
async def test_only_the_last_box_after_the_thinking_counts(env, reply, answer, reward):
    assert (await play(env, {**env.examples(False)[0], "answer": answer}, reply)).reward == reward


def test_another_seed_trains_on_nothing_held_out(env):
    other = discovery.load("math-problems", {"train": 5000, "held_out": 0, "level": 1, "seed": 1})
    assert not set(map(question, other.examples(False))) & set(map(question, env.examples(True)))


def test_a_data_set_gives_final_answers_and_a_split(tmp_path):
    forms = ["{}", "Add them.\n#### {}", "So $\\boxed{{{}}}$."]
    rows = [{"task": f"{n} + 1?", "answer": forms[n % 3].format(n + 1)} for n in range(60)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    env = discovery.load("math-problems", {"dataset": str(tmp_path), "question_column": "task"})
    examples = [*env.examples(False), *env.examples(True)]
    assert len(env.examples(True)) > 0
    assert sorted((int(question(e).split()[0]), int(e["answer"])) for e in examples) == [(n, n + 1) for n in range(60)]
    with pytest.raises(ValueError, match="has no column 'problem'"):
        discovery.load("math-problems", {"dataset": str(tmp_path)})


def test_several_levels_or_a_data_sets_column_give_a_difficulty(tmp_path):
    def difficulties(**args):
        return {each.get("difficulty") for each in discovery.load("math-problems", args).examples(False)}

    assert difficulties(level=[1, 3], train=30, held_out=0) == {1, 3}
    assert difficulties(level=3, train=30, held_out=0) == {None}
    rows = [{"problem": f"{n} + 1?", "answer": n + 1, "stars": n % 2 + 0.5} for n in range(20)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert difficulties(dataset=str(tmp_path), difficulty_column="stars") == {0.5, 1.5}
