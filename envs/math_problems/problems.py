"""Families of competition-style problems. Each draws one problem of a level from 1 to 3, and solves it exactly."""

from collections.abc import Callable
from fractions import Fraction
from itertools import combinations
from math import comb, lcm, prod
from random import Random

Problem = tuple[str, int | Fraction]
PRIMES = [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31]


def power_tower(rng: Random, level: int) -> Problem:
    base, modulus = rng.randint(2, 99), rng.randint(11, 10 ** (level + 1))
    middle, top = rng.randint(3, 9 * level), rng.randint(2, 4 * level)
    question = f"Find the remainder when ${base}^{{{middle}^{{{top}}}}}$ is divided by ${modulus}$."
    return question, pow(base, middle**top, modulus)


def remainders(rng: Random, level: int) -> Problem:
    moduli = sorted(rng.sample(range(4, 8 + 8 * level), level + 1))
    period, floor = lcm(*moduli), rng.randint(1, 99) * 10**level
    number = floor + rng.randint(1, period)  # the only solution within one period
    rules = " and ".join(f"remainder ${number % modulus}$ when divided by ${modulus}$" for modulus in moduli)
    return f"Find the least integer greater than ${floor}$ that leaves {rules}.", number


def divisible_by_exactly(rng: Random, level: int) -> Problem:
    divisors, limit = sorted(rng.sample(range(2, 22), level + 2)), rng.randint(100, 3000 * level)
    exactly = rng.randint(1, min(level, 2))
    count = sum(
        (-1) ** (size - exactly) * comb(size, exactly) * (limit // lcm(*chosen))
        for size in range(exactly, len(divisors) + 1)
        for chosen in combinations(divisors, size)
    )
    listed = ", ".join(map(str, divisors))
    return f"How many positive integers up to ${limit}$ are divisible by exactly ${exactly}$ of ${listed}$?", count


def dice(rng: Random, level: int) -> Problem:
    sides = sorted(rng.randint(4, 8 + 4 * level) for _ in range(level + 2))
    total = rng.randint(len(sides) + 3, sum(sides) - 3)
    ways = sum(
        (-1) ** size * comb(total - sum(over) - 1, len(sides) - 1)
        for size in range(len(sides) + 1)
        for over in combinations(sides, size)
        if total > sum(over)
    )
    question = (
        f"Fair dice with ${', '.join(map(str, sides))}$ faces, each numbered from one upwards, are rolled once each. "
        f"Find the probability that their sum is ${total}$, as a fraction."
    )
    return question, Fraction(ways, prod(sides))


def lattice_paths(rng: Random, level: int) -> Problem:
    width, height = rng.randint(5, 6 + 2 * level), rng.randint(5, 6 + 2 * level)
    closed = sorted(rng.sample([(x, y) for x in range(1, width) for y in range(1, height)], level))
    first_reached: dict[tuple[int, int], int] = {}  # paths to a point that meet no closed point before it
    for x, y in [*closed, (width, height)]:
        spoiled = sum(ways * comb(x - a + y - b, x - a) for (a, b), ways in first_reached.items() if b <= y)
        first_reached[x, y] = comb(x + y, x) - spoiled
    question = (
        f"A path goes from the origin to $({width}, {height})$ in unit steps right or up. "
        f"How many such paths avoid {' and '.join(f'${point}$' for point in closed)}?"
    )
    return question, first_reached[width, height]


def power_sum(rng: Random, level: int) -> Problem:
    a, b, c = (rng.choice([-1, 1]) * rng.randint(2, 9) for _ in range(3))
    power = rng.randint(2 * level + 1, 2 * level + 2)
    sums = [3, -a, a * a - 2 * b]
    while len(sums) <= power:
        sums.append(-a * sums[-1] - b * sums[-2] - c * sums[-3])
    question = (
        f"Let $r, s, t$ be the complex roots of $x^3 {a:+}x^2 {b:+}x {c:+}$. "
        f"Find $r^{{{power}}} + s^{{{power}}} + t^{{{power}}}$."
    )
    return question, sums[power]


def divisor_sum(rng: Random, level: int) -> Problem:
    powers = {prime: rng.randint(1, 4 if prime < 5 else 2) for prime in rng.sample(PRIMES[: 5 + level], level + 2)}
    least = {prime: rng.randint(1, powers[prime]) for prime in rng.sample(list(powers), 2)}
    number, factor = (prod(prime**power for prime, power in each.items()) for each in (powers, least))
    total = prod(sum(prime**k for k in range(least.get(prime, 0), power + 1)) for prime, power in powers.items())
    return f"Find the sum of the positive divisors of ${number}$ that are multiples of ${factor}$.", total


def cevian(rng: Random, level: int) -> Problem:
    ab, ac = rng.randint(4, 12 * level), rng.randint(4, 12 * level)
    bc = rng.randint(abs(ab - ac) + 1, ab + ac - 1)
    share = Fraction(rng.randint(1, 1 + 2 * level), 2 + 2 * level + rng.randint(0, 3))  # BD / BC
    ratio = share / (1 - share)
    question = (
        f"Triangle $ABC$ has $AB = {ab}$, $AC = {ac}$ and $BC = {bc}$. Point $D$ lies on side $BC$, with "
        f"$BD : DC = {ratio.numerator} : {ratio.denominator}$. Find the exact square of the length of $AD$."
    )
    return question, share * ac**2 + (1 - share) * ab**2 - share * (1 - share) * bc**2


def trailing_zeros(rng: Random, level: int) -> Problem:
    powers = {prime: rng.randint(1, level + 1) for prime in rng.sample(PRIMES[:5], 2 + (level == 3))}
    number, base = rng.randint(40, 700 * level), prod(prime**power for prime, power in powers.items())
    zeros = min(sum(number // prime**k for k in range(1, 12)) // power for prime, power in powers.items())
    return f"How many zeros does ${number}!$ end in when it is written in base ${base}$?", zeros


def floor_sum(rng: Random, level: int) -> Problem:
    slope = Fraction(rng.randint(2, 15 * level), rng.choice(PRIMES[2 : 2 + 3 * level]))
    top, bottom, last = slope.numerator, slope.denominator, rng.randint(20, 10 ** (level + 1))
    periods, rest = divmod(last, bottom)
    dropped = periods * comb(bottom, 2) + sum(top * k % bottom for k in range(rest + 1))
    question = f"Find $\\sum_{{k=1}}^{{{last}}} \\left\\lfloor \\frac{{{top}k}}{{{bottom}}} \\right\\rfloor$."
    return question, (top * comb(last + 1, 2) - dropped) // bottom


FAMILIES: list[Callable[[Random, int], Problem]] = [
    power_tower,
    remainders,
    divisible_by_exactly,
    dice,
    lattice_paths,
    power_sum,
    divisor_sum,
    cevian,
    trailing_zeros,
    floor_sum,
]
