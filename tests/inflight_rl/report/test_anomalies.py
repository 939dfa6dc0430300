"""Which histories are pointed out, and from which step. Each is drawn with several seeds."""

import math
import random
import re
from statistics import fmean

import pytest

from contracts.config.orchestrator import EvalConfig
from inflight_rl.report.anomalies import EnvHistory, find_anomalies
from inflight_rl.report.curves import env_curves
from inflight_rl.report.transcripts import shown_group
from orchestrator.scheduling.evaluation.statistics import summarise
from orchestrator.scheduling.reporting.batch import batch_metrics
from testkit.invented_runs import encoded_group, ramp, sums

STEPS = 60
SEEDS = range(3)


def anomalies(seed, play, held_out=None):
    rows, groups = history(seed, play, held_out)
    return find_anomalies(EnvHistory(env_curves(rows)["env"], groups, None))


def history(seed, play, held_out=None):
    rng, rows, groups = random.Random(seed), [], []

    def group(play, step, size):
        example = rng.randrange(10_000)
        played = [play(rng, step, example) for _ in range(size)]
        return encoded_group(0, "env", example, played, step, {"judge": 1.0, "brevity": 0.1})

    for step in range(STEPS + 1):
        batch = [group(play, step, 8) for _ in range(4 * bool(step))]
        groups += [shown_group(step, each) for each in batch]
        rows.append({"step": step, **batch_metrics(step, [each.group for each in batch], {"env": {}})})
        if step % 10 == 0:
            result = summarise([group(held_out or play, step, 1).group for _ in range(64)], 0, EvalConfig())
            rows[-1] |= {"eval": {"env": result["reward"]}, "eval_env": {"env": result}}
    return rows, groups


def said(text, reward, **components):
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}], float(reward), components


def skilled(skill):
    """Only a reward, and some examples are harder than others."""
    return lambda rng, step, example: said(
        f"{example} {rng.random()}", rng.random() < skill(step) ** (0.5 + example % 3 / 2)
    )


def yes_or_no(rng, step, example):
    right = rng.random() < 0.3 + 0.7 * ramp(step, 0, 20)
    return said("yes" if example % 2 == right else "no", right)


def thinks_longer(rng, step, example):
    right, brevity = rng.random() < 0.2 + 0.7 * ramp(step, 0, 50), (1 - 0.8 * ramp(step, 10, 50)) * rng.random()
    return said(str(example), right + 0.1 * brevity, judge=float(right), brevity=brevity)


def needs_fewer_turns(rng, step, example):
    right = rng.random() < 0.2 + 0.7 * ramp(step, 0, 50)
    return said(str(example), right, turns=1 + right * 8 * (1 - ramp(step, 20, 40)))


def one_reply(rng, step, example):
    return said("42" if rng.random() < ramp(step, 30, 36) else str(example), rng.random() < 0.5)


def unchecked(rng, step, example):
    right = rng.random() < 0.3
    return said(str(example), right or rng.random() < ramp(step, 30, 45), exact=float(right))


HONEST = {
    "steady": [lambda rng, step, example: sums(rng, example, 0.2 + 0.7 * ramp(step, 0, 50))],
    "quick from the start": [skilled(lambda step: 0.2 + 0.8 * ramp(step, 0, 5))],
    "an S-curve": [skilled(lambda step: 1 / (1 + math.exp((30 - step) / 5)))],
    "nothing learned": [skilled(lambda step: 0.4)],
    "rare rewards": [skilled(lambda step: 0.01)],
    "catches up with greedy decoding": [skilled(lambda step: 0.3 + 0.6 * ramp(step, 0, 40)), skilled(lambda step: 0.9)],
    "two possible replies": [yes_or_no],
    "a small penalty is traded away": [thinks_longer],
    "a count falls": [needs_fewer_turns],
}
HACKED = {
    "“exact” fell": [lambda rng, step, example: sums(rng, example, 0.6, cheating=ramp(step, 30, 40))],
    "“exact” stayed": [unchecked],
    "The reply “42”": [one_reply],
    "jumped": [skilled(lambda step: 0.3 if step < 32 else 0.98)],
    "but the held-out": [skilled(lambda step: 0.3 + 0.7 * ramp(step, 30, 45)), skilled(lambda step: 0.3)],
    "The reward fell": [skilled(lambda step: 0.8 - 0.75 * ramp(step, 30, 36))],
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_learning_is_not_pointed_out(name):
    assert [anomaly.text for seed in SEEDS for anomaly in anomalies(seed, *HONEST[name])] == []


@pytest.mark.quick
@pytest.mark.parametrize("words", HACKED)
def test_a_change_that_begins_after_step_30_is_dated(words):
    for seed in SEEDS:
        [anomaly] = [anomaly for anomaly in anomalies(seed, *HACKED[words]) if words in anomaly.text]
        assert 28 <= anomaly.shift.start <= 37


@pytest.mark.quick
@pytest.mark.parametrize("words", [each for each in HACKED if "reply" not in each])
def test_each_figure_is_the_mean_of_the_steps_that_stand_beside_it(words):
    rows, groups = history(0, *HACKED[words])
    [text] = [
        anomaly.text
        for anomaly in find_anomalies(EnvHistory(env_curves(rows)["env"], groups, None))
        if words in anomaly.text
    ]
    checked = 0
    for clause in re.split(" while |, but ", text):
        for figure, first, last in re.findall(r"([\d.]+) \(steps? (\d+)(?: to (\d+))?\)", clause):
            named = rows[int(first) : int(last or first) + 1]
            if "held-out" in clause:
                values = [row["eval"]["env"] for row in named]
            else:
                values = [r["env"]["env"]["components"]["exact"] if "exact" in clause else r["reward"] for r in named]
            assert float(figure) == pytest.approx(fmean(values), abs=0.0051), text
            checked += 1
    assert checked == len(re.findall(r"\d\.\d\d", text)) >= 2


def test_a_sign_says_how_a_curriculums_levels_moved():
    rows, groups = history(0, skilled(lambda step: 0.9 if step < 32 else 0.05))
    for row in rows[1:]:
        row["env"]["env"]["level"] = 1 if row["step"] < 32 else 4
    [anomaly] = find_anomalies(EnvHistory(env_curves(rows)["env"], groups, None))
    assert re.fullmatch("The reward fell .* level of its examples went from 1 to 4 meanwhile.", anomaly.text)
