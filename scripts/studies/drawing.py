"""Held-out rewards over steps, with their bands, as SVG."""

from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from testkit.studies import Figures, Interval

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 340, 44, 600, 58, 300
_COLOURS = "#2563eb #d97706 #059669 #9333ea #dc2626 #0891b2 #65a30d #db2777 #57534e #111827 #92400e".split()  # noqa: SIM905

Band = dict[int, Interval]  # by step


class Curves(NamedTuple):
    title: str
    lines: dict[str, Band]
    seeds: int
    warm_steps: int = 0
    unit: str = "step {}"


def band(rows: list[Figures], env: str) -> Band:
    return {int(step): Interval.of([row["curve"][step][env] for row in rows]) for step in rows[0]["curve"]}


def draw(curves: Curves) -> str:
    last, warm = max(step for line in curves.lines.values() for step in line), curves.warm_steps

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(reward: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * min(max(reward, 0), 1), 1)

    def points(pairs: Iterable[tuple[int, float]]) -> str:
        return " ".join(f"{x(step)},{y(reward)}" for step, reward in pairs)

    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 22, curves.title, 'font-size="15" font-weight="bold" fill="#111827"'),
        _text(_LEFT, 42, f"Held-out reward: the mean of {curves.seeds} seeds, with its 95% interval"),
    ]
    if warm:
        parts += [
            f'<rect x="{_LEFT}" y="{_TOP}" width="{x(warm) - _LEFT:.1f}" height="{_BOTTOM - _TOP}" fill="#f3f4f6"/>',
            _text(_LEFT + 6, _TOP + 16, "warm-up"),
            _text(x(warm) + 6, _TOP + 16, "RL"),
        ]
    for reward in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M{_LEFT} {y(reward)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(_text(_LEFT - 6, y(reward) + 4, f"{reward:g}", 'text-anchor="end"'))
    for step in (0, warm or last // 2, last):
        parts.append(_text(x(step), _BOTTOM + 20, curves.unit.format(step), 'text-anchor="middle"'))
    for place, (name, line) in enumerate(curves.lines.items()):
        trained = [(step, each) for step, each in line.items() if step >= warm]  # the warm-up has only its two ends
        above = [(step, each.mean + each.half_width) for step, each in trained]
        below = [(step, each.mean - each.half_width) for step, each in reversed(trained)]
        means, colour = [(step, each.mean) for step, each in line.items()], _COLOURS[place % len(_COLOURS)]
        stroke = f'fill="none" stroke="{colour}"'
        parts += [
            f'<polygon points="{points(above + below)}" fill="{colour}" opacity="0.12"/>',
            f'<polyline points="{points(means[: -len(trained) + 1])}" {stroke} stroke-dasharray="3 4"/>',
            f'<polyline points="{points(means[-len(trained) :])}" {stroke} stroke-width="2"/>',
            _text(_RIGHT + 12, _TOP + 16 + 18 * place, name, f'fill="{colour}"'),
        ]
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="#4b5563"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
