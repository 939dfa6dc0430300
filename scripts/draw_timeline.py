"""Draw docs/scheduling.svg from a run of the real scheduler on virtual time."""

from pathlib import Path

from inflight_rl.plan.scenario import Scenario
from inflight_rl.plan.simulation import simulate
from inflight_rl.plan.trace import GroupTrace, Trace
from inflight_rl.plan.workloads import Workload

_WORKLOAD = {
    "steps": 40,
    "batch_size": 8,
    "rollouts_per_example": 4,
    "max_inflight_rollouts": 32,
    "max_staleness": 3,
    "train_step_s": 5,
    "env": [
        {"name": "slow", "median_s": 14, "sigma_example": 0.5, "sigma_rollout": 0.35, "cap_s": 45},
        {"name": "fast", "median_s": 1, "sigma_example": 0.2, "sigma_rollout": 0.3, "cap_s": 1.5},
    ],
}
_SEED = 0
_STEPS = range(21, 29)
_COLOURS = {"slow": "#c2571a", "fast": "#1f6fb2"}
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 900, 125, 30, 62, 23


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _box(left: float, right: float, y: float, height: float, colour: str) -> str:
    return f'<rect x="{left:.1f}" y="{y:.1f}" width="{right - left:.1f}" height="{height}" fill="{colour}"/>'


def draw(scenario: Scenario, trace: Trace, train_s: float) -> str:
    shown = [group for group in trace.groups.values() if group.step in _STEPS]
    rows: list[GroupTrace] = sorted(shown, key=lambda group: (group.ticket.env != "slow", group.started_s[0]))
    first_s, last_s = min(group.started_s[0] for group in rows), trace.published_s[_STEPS[-1] - 1]

    def x(time_s: float) -> float:
        return _LEFT + (time_s - first_s) / (last_s - first_s) * (_WIDTH - _LEFT - _RIGHT)

    bottom = _TOP + _ROW * len(rows) + 14
    parts = [_box(0, _WIDTH, 0, bottom + 52, "#fff"), _text(10, 20, "version served"), _text(10, 47, "trainer")]
    for version, time_s in enumerate(trace.published_s, 1):
        if first_s <= time_s <= last_s:
            parts += [_box(x(time_s), x(time_s) + 1, 25, bottom - 25, "#d5d5d5")]
            parts += [_text(x(time_s), 20, f"v{version}", "middle")]
        if first_s <= time_s - train_s < last_s - 1:
            parts += [_box(x(time_s - train_s) + 1, x(time_s), 33, 20, "#444")]
            parts += [_text(x(time_s - train_s / 2), 47, str(version), "middle", "#fff")]
    for row, group in enumerate(rows):
        assert group.step, "only trained groups are shown"
        env, step = group.ticket.env, group.step
        y = _TOP + _ROW * row + (10 if env == "fast" else 0)
        if row == 0 or env != rows[row - 1].ticket.env:
            parts.append(_text(10, y + 12, f"{env} groups", colour=_COLOURS[env]))
        for index, start_s in enumerate(group.started_s):
            parts.append(_box(x(start_s), x(group.ended_s[index]), y + 4 * index, 3, _COLOURS[env]))
        whole_s, taken_s = max(group.ended_s.values()), trace.published_s[step - 1] - train_s
        parts.append(_box(x(whole_s), x(taken_s), y + 7, 1, "#777"))
        parts.append(_text(x(taken_s) + 4, y + 12, f"v{group.ticket.version} → {step}"))
    parts += [
        _text(
            10, bottom + 20, "Each bar is a rollout in a slot. A thin line is a finished group waiting for its step."
        ),
        _text(
            10, bottom + 38, f"“vN → S”: opened on version N, trained in step S. {last_s - first_s:.0f} s, simulated."
        ),
    ]
    size = f'viewBox="0 0 {_WIDTH} {bottom + 52}" width="{_WIDTH}" height="{bottom + 52}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f"<title>{scenario.name}</title>", *parts, "</svg>", ""])


def main() -> None:
    workload = Workload.model_validate(_WORKLOAD)
    scenario = workload.scenario("A slow and a fast environment under max_staleness 3", _SEED)
    picture = draw(scenario, simulate(scenario), workload.train_step_s)
    (Path(__file__).parent.parent / "docs" / "scheduling.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
