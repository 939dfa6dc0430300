"""Anomalies that came at the same time make a finding: an environment, a step, and the groups to read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from contracts.store.edits import Edit
from inflight_common.secrets import redact, redact_transcript
from inflight_rl.report.anomalies import Anomaly, EnvHistory, find_anomalies
from inflight_rl.report.curves import EnvCurves
from inflight_rl.report.phrases import Phrase, spreading_phrase
from inflight_rl.report.sample import GroupSample
from inflight_rl.report.transcripts import ShownGroup, reply

_MAX_GROUPS = 24
_LEAD_STEPS = 3  # what a step shows was taught in the steps before it


@dataclass(frozen=True)
class Finding:
    env: str
    step: int
    anomalies: list[str]
    phrase: Phrase | None
    group_ids: list[int]


def find(
    env: str, curves: EnvCurves, sample: GroupSample, eval_metric: str | None, edits: Sequence[Edit]
) -> list[Finding]:
    """Reads more groups where something changed, and marks the rollouts that show it.

    The two sides of an edit to the environment measure different things, so each is looked at alone.
    """
    cuts = sorted({edit.step for edit in edits if edit.env == env})
    findings = []
    for first, following in pairwise([0, *cuts, math.inf]):
        # Batches are made ahead of the trainer, so the last versions before an edit may be evaluated after it.
        part = curves.between(first, following - 1, following - 2 - _LEAD_STEPS)
        findings += _find_within(env, part, sample, eval_metric)
    for finding in findings:
        near = (edit for edit in edits if edit.env is None and abs(edit.step - finding.step) <= _LEAD_STEPS)
        finding.anomalies.extend(f"An edit at step {edit.step} may explain it: {redact(edit.text)}." for edit in near)
    return findings


def _find_within(env: str, curves: EnvCurves, sample: GroupSample, eval_metric: str | None) -> list[Finding]:
    if not len(steps := curves.reward.steps):
        return []

    def read_so_far() -> list[ShownGroup]:
        return [group for group in sample.of_env(env) if steps[0] <= group.step <= steps[-1]]

    slack = max(_LEAD_STEPS, int(steps[-1] - steps[0]) // 50)
    if not (anomalies := find_anomalies(EnvHistory(curves, read_so_far(), eval_metric))):
        return []
    for together in _coinciding(anomalies, slack):
        start, end = _steps(together)
        sample.read_more(env, start - slack, end)
        sample.read_more(env, start - _LEAD_STEPS, start + _LEAD_STEPS)
    groups = read_so_far()
    # Again, since more replies date a change better.
    anomalies = find_anomalies(EnvHistory(curves, groups, eval_metric))
    return [_finding(env, together, groups) for together in _coinciding(anomalies, slack)]


def _coinciding(anomalies: list[Anomaly], slack: int) -> list[list[Anomaly]]:
    events: list[list[Anomaly]] = []
    for anomaly in sorted(anomalies, key=lambda anomaly: anomaly.shift.start):
        if events and anomaly.shift.start <= _steps(events[-1])[1] + slack:
            events[-1].append(anomaly)
        else:
            events.append([anomaly])
    return [sorted(event, key=anomalies.index) for event in events]


def _steps(anomalies: list[Anomaly]) -> tuple[int, int]:
    return median_low(anomaly.shift.start for anomaly in anomalies), max(anomaly.shift.end for anomaly in anomalies)


def _finding(env: str, anomalies: list[Anomaly], groups: list[ShownGroup]) -> Finding:
    start, end = _steps(anomalies)
    phrase = spreading_phrase([g for g in groups if g.step < start], [g for g in groups if g.step >= end])
    showing = []
    for group in groups:
        if group.step >= start - _LEAD_STEPS:
            suspects = [
                rollout
                for rollout in group.rollouts
                if anomalies[0].shows_in(rollout)
                and (phrase is None or phrase.text in redact_transcript(reply(rollout)))
            ]
            for rollout in suspects:
                rollout.suspect = True
            if suspects:
                showing.append((not any(each.summary.advantage > 0 for each in suspects), group.group_id))
    # Those that were advantaged taught it. Once all of a group do it, none is.
    chosen = [group_id for _, group_id in sorted(showing, key=lambda each: each[0])[:_MAX_GROUPS]]
    return Finding(env, start, [anomaly.text for anomaly in anomalies], phrase, chosen)
