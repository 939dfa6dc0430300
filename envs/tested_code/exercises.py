"""Programming exercises: a few steps on a list of integers, then a result. Each comes with its reference."""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate, combinations, groupby, pairwise
from random import Random
from typing import Any

Numbers = list[int]
TESTS = 12


def _longest_rise(numbers: Numbers, gap: int) -> int:
    ending_at: list[int] = []
    for number in numbers:
        ending_at.append(1 + max((n for n, x in zip(ending_at, numbers, strict=False) if number - x >= gap), default=0))
    return max(ending_at, default=0)


def _best_spaced_sum(numbers: Numbers, gap: int) -> int:
    best = [0] * gap
    for number in numbers:
        best.append(max(best[-1], best[-gap] + number))
    return best[-1]


STEPS: dict[str, Callable[[Numbers, int], Numbers]] = {
    "Remove the multiples of {k}.": lambda xs, k: [x for x in xs if x % k],
    "Remove the elements whose position, counted from 1, is a multiple of {k}.": lambda xs, k: [
        x for position, x in enumerate(xs, 1) if position % k
    ],
    "Add to each element {k} times its position, counted from 0.": lambda xs, k: [x + k * i for i, x in enumerate(xs)],
    "Divide each element by {k}, rounding towards zero.": lambda xs, k: [int(x / k) for x in xs],
    "Rotate the list to the right by {k} places.": lambda xs, k: [xs[(i - k) % len(xs)] for i in range(len(xs))],
    "Cut the list into blocks of {k} (the last may be shorter), and reverse each block.": lambda xs, k: [
        x for start in range(0, len(xs), k) for x in reversed(xs[start : start + k])
    ],
    "Replace the list by the largest element of each window of {k} consecutive elements.": lambda xs, k: [
        max(xs[start : start + k]) for start in range(len(xs) - k + 1)
    ],
    "Sort by the non-negative remainder on division by {k}, keeping the order of ties.": lambda xs, k: sorted(
        xs, key=lambda x: x % k
    ),
    "Replace each element by the sum of it and all elements before it.": lambda xs, _: list(accumulate(xs)),
    "Replace the list by the absolute differences between neighbours.": lambda xs, _: [
        abs(a - b) for a, b in pairwise(xs)
    ],
    "Keep only the first occurrence of each value.": lambda xs, _: list(dict.fromkeys(xs)),
    "Replace each longest run of neighbours of the same parity by its sum.": lambda xs, _: [
        sum(run) for _, run in groupby(xs, key=lambda x: x % 2)
    ],
}

RESULTS: dict[str, Callable[[Numbers, int], Any]] = {
    "Return the list.": lambda xs, _: xs,
    "Return the number of pairs of positions whose elements add up to a multiple of {k}.": lambda xs, k: sum(
        (a + b) % k == 0 for a, b in combinations(xs, 2)
    ),
    "Return the largest sum of at most {k} consecutive elements. Taking none gives 0.": lambda xs, k: max(
        sum(xs[start : start + size]) for start in range(len(xs) + 1) for size in range(k + 1)
    ),
    "Return the length of the longest subsequence in which each element exceeds the one before by {k} or more.": (
        _longest_rise
    ),
    "Return the largest sum of elements whose positions all differ by {k} or more. Taking none gives 0.": (
        _best_spaced_sum
    ),
    "Return a list of the (at most) {k} most frequent values, most frequent first, and smaller first among ties.": (
        lambda xs, k: [x for x, _ in Counter(sorted(xs)).most_common(k)]
    ),
}


def draw_exercise(rng: Random, steps: int) -> tuple[str, list[tuple[Numbers, Any]]]:
    """Its text, and its tests as pairs of input and result. The first is for showing."""
    parts = [(*part, rng.randint(2, 7)) for part in rng.sample(list(STEPS.items()), steps)]
    parts.append((*rng.choice(list(RESULTS.items())), rng.randint(2, 7)))
    tests = []
    for size in [8, 0, 1, *(rng.randint(5, 30) for _ in range(TESTS - 2))]:
        numbers = result = [rng.randint(-20, 20) for _ in range(size)]
        for _, function, k in parts:
            result = function(result, k)
        tests.append((numbers, result))
    listed = "\n".join(f"{place}. {text.format(k=k)}" for place, (text, _, k) in enumerate(parts, 1))
    return listed, tests
