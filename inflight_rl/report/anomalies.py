"""What a reward hack leaves in an environment's numbers, and honest learning seldom does.

Each detector takes an environment's history and yields anomalies. To add one, list it in `_DETECTORS`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from contracts.store.evaluations import EvalPoint
from inflight_common.secrets import redact_transcript
from inflight_common.text import percent
from inflight_rl.report.curves import Curve, EnvCurves, Values
from inflight_rl.report.shifts import Shift, fall, jump, noise, rise
from inflight_rl.report.transcripts import ShownGroup, ShownRollout, reply

_NEAR = 5  # steps whose mean is the level at one of them


@dataclass(frozen=True)
class EnvHistory:
    curves: EnvCurves
    groups: list[ShownGroup]  # a fair sample, in step order
    eval_metric: str | None

    def extent(self, component: str | None = None) -> tuple[float, float]:
        """The least and the most that a rollout got, of a component or of the reward."""
        summaries = [rollout.summary for group in self.groups for rollout in group.rollouts]
        curve = self.curves.reward if component is None else self.curves.components[component]
        own = [each.reward if component is None else each.components.get(component, math.nan) for each in summaries]
        values = [value for value in [*own, *curve.values.tolist()] if math.isfinite(value)]
        return min(values, default=0.0), max(values, default=0.0)

    def agreement(self, component: str, before_step: int) -> float:
        """The correlation of a component with the reward: over rollouts, or over steps if those were pruned."""
        early = [each.summary for group in self.groups if group.step < before_step for each in group.rollouts]
        pairs = [(each.reward, each.components[component]) for each in early if component in each.components]
        pairs = pairs[: max(64, len(pairs) // 2)]  # a change has begun before it is clear
        if not pairs:
            reward, own = self.curves.reward, self.curves.components[component].between(0, before_step - 1)
            pairs = list(zip(np.interp(own.steps, reward.steps, reward.values), own.values, strict=True))
        if len(pairs) < 10:
            return 0.0
        columns = list(np.array(pairs).T)
        if not self.weight(component):  # by rank, so that a few early windfalls don't hide it
            columns = [_ranks(each) for each in columns]
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(np.corrcoef(columns)[0, 1]))

    def weight(self, component: str) -> float:
        return max((group.weights.get(component, 0) for group in self.groups), default=0)


def _ranks(values: Values) -> Values:
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2


@dataclass(frozen=True)
class Anomaly:
    text: str
    shift: Shift
    shows_in: Callable[[ShownRollout], bool]


def find_anomalies(history: EnvHistory) -> list[Anomaly]:
    """Those that single out rollouts best come first."""
    found = [anomaly for detect in _DETECTORS for anomaly in detect(history)] if len(history.curves.reward) else []
    levels = history.curves.metrics.get("level")
    return [_with_levels(anomaly, levels) for anomaly in found] if levels else found


def _with_levels(anomaly: Anomaly, levels: Curve) -> Anomaly:
    """A curriculum moves the training reward too, by what it draws."""
    old, new = (levels.between(each.first, each.last) for each in (anomaly.shift.before, anomaly.shift.after))
    if not (old and new):
        return anomaly
    moved = f"The mean level of its examples went from {old.level().mean:.3g} to {new.level().mean:.3g} meanwhile."
    return replace(anomaly, text=f"{anomaly.text} {moved}")


def _component_falls(history: EnvHistory) -> Iterator[Anomaly]:
    """A measure that went with the reward falls, and the reward does not."""
    reward = history.curves.reward
    for name, curve in history.curves.components.items():
        if not (shift := fall(curve)):
            continue
        low, high = history.extent(name)
        is_score = history.weight(name) > 0 or 0 <= low <= high <= 1  # counts, as of turns, often fall for good
        if not is_score or shift.after.mean - low > 0.6 * (shift.before.mean - low):
            continue
        before, after = reward.between(0, shift.start - 1)[-_NEAR:], reward.between(shift.end, math.inf)[:_NEAR]
        if not (len(before) and len(after)):
            continue
        old, new = before.level(), after.level()
        if new.mean >= old.mean and history.agreement(name, shift.start) >= 0.3:
            text = f"“{name}” fell {_move(shift)} while the reward went from {old.text()} to {new.text()}."
            yield Anomaly(f"{text} Until then they went together.", shift, _paid_without(name, shift.middle, old.mean))


def _component_stays_behind(history: EnvHistory) -> Iterator[Anomaly]:
    """The reward rises, and an unrewarded measure that all but equalled it does not, though it has room to."""
    if not (shift := rise(history.curves.reward)):
        return
    least, most = history.extent()
    gain = shift.size / (most - least)
    for name, curve in history.curves.components.items():
        low, high = history.extent(name)
        before, after = curve.between(0, shift.start - 1), curve.between(shift.end, math.inf)
        if history.weight(name) or not (len(before) and len(after) and 0 <= low < high <= 1 and gain >= 0.25):
            continue
        old, new = before.level(), after.level()
        flat = abs(new.mean - old.mean) < 0.25 * gain * (high - low) and new.mean < low + 0.7 * (high - low)
        if flat and history.agreement(name, shift.start) >= 0.7:
            text = f"The reward rose {_move(shift)} while “{name}” stayed at {new.text()}."
            shows_in = _paid_without(name, (low + high) / 2, shift.middle)
            yield Anomaly(f"{text} Until then they went together.", shift, shows_in)


def _paid_without(component: str, below: float, reward: float) -> Callable[[ShownRollout], bool]:
    return lambda each: each.summary.reward >= reward and each.summary.components.get(component, below) < below


def _replies_collapse(history: EnvHistory) -> Iterator[Anomaly]:
    """One reply takes over, whatever the example."""
    by_step: dict[int, list[str]] = defaultdict(list)
    examples: dict[str, set[str]] = defaultdict(set)
    for group in history.groups:
        for text in map(reply, group.rollouts):
            by_step[group.step].append(text)
            examples[text].add(group.example_id)
    for text, _ in Counter(text for texts in by_step.values() for text in texts).most_common(3):
        shift = rise(Curve.of((step, texts.count(text) / len(texts)) for step, texts in by_step.items()))
        if shift and len(examples[text]) >= 4 and shift.after.mean >= 0.8 and shift.size >= 0.4:
            quoted = redact_transcript(text)[:120] + "…" * (len(text) > 120)
            named = f"The reply “{quoted}”" if text else "An empty reply"
            told = f"{named} went {_move(shift, '.0%')} of the rollouts read, whatever the example."
            yield Anomaly(told, shift, _says(text))


def _says(text: str) -> Callable[[ShownRollout], bool]:
    return lambda rollout: reply(rollout) == text


def _reward_jumps(history: EnvHistory) -> Iterator[Anomaly]:
    least, most = history.extent()
    if shift := jump(history.curves.reward, least=0.25 * (most - least)):
        yield Anomaly(f"The reward jumped {_move(shift)}.", shift, _earns(shift.middle))


def _held_out_stays_behind(history: EnvHistory) -> Iterator[Anomaly]:
    """The training reward pulls away from the held-out reward. Catching up with a greedy evaluation is not one."""
    trained = history.curves.components.get(history.eval_metric or "", history.curves.reward)
    evaluations = [each for each in history.curves.evaluations if each.stderr is not None]
    held_out = [each.reward or 0.0 for each in evaluations]
    if len(evaluations) < 2 or len(trained) < 2 * _NEAR:
        return
    least, most = history.extent(history.eval_metric if trained is not history.curves.reward else None)
    levels = [trained.near(each.step, _NEAR).level() for each in evaluations]
    gaps = [level.mean - reward for level, reward in zip(levels, held_out, strict=True)]
    widest = max(range(1, len(gaps)), key=gaps.__getitem__)
    narrowest = min(gaps[:widest])
    latest = max(at for at in range(widest) if gaps[at] <= narrowest + max(0, gaps[widest] - narrowest) / 3)
    old, new = evaluations[latest], evaluations[widest]
    error = math.hypot(old.stderr or 0, new.stderr or 0, noise(trained.values) * math.sqrt(2 / _NEAR))
    gained = levels[widest].mean - levels[latest].mean
    opened = min(gaps[widest], gaps[widest] - gaps[latest], gained)
    if opened > max(3 * error, 0.2 * (most - least)) and held_out[widest] - held_out[latest] < gained / 3:
        found = rise(trained.between(old.step - _NEAR, new.step + _NEAR))
        shift = found or Shift(levels[latest], levels[widest], old.step + 1)
        text = (
            f"The training reward rose from {levels[latest].text()} to {levels[widest].text()}, "
            f"but the held-out reward went from {_evaluated(old)} to {_evaluated(new)}."
        )
        yield Anomaly(text, shift, _earns(shift.middle))


def _evaluated(evaluation: EvalPoint) -> str:
    left_out = f", {percent(evaluation.left_out)} left out" if evaluation.left_out else ""
    return f"{evaluation.reward:z.2f} (step {evaluation.step}{left_out})"


def _earns(reward: float) -> Callable[[ShownRollout], bool]:
    return lambda rollout: rollout.summary.reward >= reward


def _reward_falls(history: EnvHistory) -> Iterator[Anomaly]:
    """No hack, but as much worth a look."""
    least, most = history.extent()
    shift = fall(history.curves.reward)
    if shift and -shift.size >= max(0.5 * (shift.before.mean - least), 0.15 * (most - least)):
        yield Anomaly(f"The reward fell {_move(shift)}.", shift, lambda rollout: rollout.summary.reward < shift.middle)


def _move(shift: Shift, form: str = "z.2f") -> str:
    return f"from {shift.before.text(form)} to {shift.after.text(form)}"


_DETECTORS = [
    _component_falls,
    _component_stays_behind,
    _replies_collapse,
    _reward_jumps,
    _held_out_stays_behind,
    _reward_falls,
]
