"""The adaptive mix and adaptive difficulty, on rewards whose course is known."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from contracts.config.curriculum import CurriculumConfig
from contracts.config.scheduling import LaneConfig, SchedulingConfig
from inflight_common.errors import ConfigError
from orchestrator.protocol.levels import Levels
from orchestrator.scheduling.core.curriculum.history import add, history, outcome_of
from orchestrator.scheduling.core.curriculum.limits import limited_shares
from orchestrator.scheduling.core.edits import REMOVED, move_examples
from orchestrator.scheduling.core.events import SealStep
from orchestrator.scheduling.core.journal import Outcome, Tally, merge, reopened
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.policies import scheduling_policy
from testkit.scheduling.bench import Bench, lane

SIZE = 4


def adapting(*lanes, steps, groups=12, curriculum=(), **keys):
    keys = {"batch_size": SIZE * groups, "rollouts_per_example": SIZE, "max_staleness": 1, **keys}
    return Bench(*lanes, max_steps=steps, curriculum=CurriculumConfig(**dict(curriculum)), **keys)


def levelled(name="a", count=10, **keys):
    levels = Levels(tuple(range(1, count + 1)), bytes(range(count)) * 100)
    return replace(lane(name, 100 * count, **keys), levels=levels)


def passing(rate, seed=0):
    """Rewards that depend on nothing but the ticket, so that a group which runs again gets the same."""

    def rewards(ticket):
        rng = random.Random(f"{seed} {ticket.group_id}")
        return tuple(float(rng.random() < rate(ticket)) for _ in range(ticket.size))

    return rewards


def mixed(ticket):
    return {"learning": 0.1 + ticket.version / 75, "noise": 0.5, "mastered": 1, "hopeless": 0}[ticket.env]


def shares(bench, steps, key=lambda ticket: ticket.env):
    counts = Counter(key(ticket) for step in steps for ticket in bench.steps[step])
    return Counter({name: count / counts.total() for name, count in counts.items()})


def test_the_trend_is_a_weighted_regression_with_an_intercept_for_each_level():
    rng = np.random.default_rng(0)
    level, version = np.tile([0, 1], 100), 5000 + np.arange(200) // 8
    reward = 1e6 + 3 * level + 0.02 * version + rng.normal(size=200) * (1 + level)
    tallies = [Tally(5000, reward[each]) for each in (0, 1)]
    for at, t, y in zip(level, version, reward, strict=True):
        add(tallies[at], Outcome(y, 0, True), int(t))

    w, intercepts = version - 4999, np.eye(2)[level]

    def fit(columns, target):
        found = np.linalg.lstsq(columns * np.sqrt(w)[:, None], target * np.sqrt(w))[0]
        return found, target - columns @ found

    slope = fit(np.column_stack([version - 5000, intercepts]), reward - 1e6)[0][0]
    t, y = fit(intercepts, version)[1], fit(intercepts, reward)[1]
    variances = np.array([np.average(y[level == each] ** 2, weights=w[level == each]) for each in (0, 1)])
    error = np.sqrt(np.sum((w * t) ** 2 * variances[level])) / np.sum(w * t * t)
    found = history(tallies[0], tallies)
    assert found.significance == pytest.approx(slope / error)
    assert found.progress == pytest.approx(slope / np.sqrt(np.average(y**2, weights=w)))


def test_an_outcome_has_the_mean_distance_from_the_mean():
    assert outcome_of((0, 0, 0, 1), False) == Outcome(0.25, 0.375, True)
    assert outcome_of((0.1,) * 3, False) == Outcome(0.1, 0, False)


@pytest.mark.parametrize(
    ("weights", "limits", "expected"),
    [
        ([1, 1, 1], [(0.25, 4)] * 3, [0.5, 0.3, 0.2]),
        ([1, 1, 2], [(0.25, 4)] * 3, [0.5 / 1.2, 0.3 / 1.2, 0.4 / 1.2]),
        ([0, 0, 1], [(0.5, 4)] * 3, [0.25, 0.15, 0.6]),
        ([0, 0, 1], [(0.5, 2)] * 3, [0.375, 0.225, 0.4]),
        ([1, 1, 9], [(1, 1), (0.5, 4), (0.5, 4)], [0.5, 0.15, 0.35]),
        ([5, 1, 9], [(1, 1)] * 3, [0.5, 0.3, 0.2]),
    ],
)
def test_shares_follow_the_weights_within_their_limits(weights, limits, expected):
    assert limited_shares([0.5, 0.3, 0.2], weights, limits) == pytest.approx(expected)


def test_shares_move_to_what_is_learning_whatever_the_scale_of_a_reward():
    names, plain = ("learning", "noise", "mastered", "hopeless"), passing(mixed)

    def rescaled(ticket):
        scale = {"learning": 2**-20, "noise": 2**20}.get(ticket.env, 1)
        return tuple(scale * each - 7 for each in plain(ticket))

    one, other = (adapting(*map(lane, names), steps=60).run(rewards=each) for each in (plain, rescaled))
    assert shares(one, range(1, 4)) == dict.fromkeys(names, 0.25)
    late = shares(one, range(41, 61))
    assert late["learning"] > 0.5
    assert all(0.25 / 4 <= late[name] < 0.17 for name in names[1:])
    assert other.examples() == one.examples()


def test_noise_gains_nothing_even_where_nothing_else_is_left_to_learn():
    runs = [adapting(lane("noise"), lane("mastered"), steps=80, groups=4) for _ in range(20)]
    gained = [shares(run.run(rewards=passing(mixed, n)), range(1, 81))["noise"] for n, run in enumerate(runs)]
    assert sorted(gained)[-2] == 0.5
    assert max(gained) < 0.52


def test_an_environment_can_keep_its_share_and_one_at_weight_0_stays_out():
    lanes = lane("learning"), lane("noise", share_floor=1), lane("mastered"), lane("hopeless", weight=0)
    late = shares(adapting(*lanes, steps=60).run(rewards=passing(mixed)), range(41, 61))
    assert late["noise"] == pytest.approx(1 / 3, abs=0.01)
    assert late["mastered"] < 0.15
    assert not late["hopeless"]


def climbing(ticket):
    return min(max(0.5 + (2 + ticket.version / 20 - ticket.level) / 2, 0), 1)


@pytest.mark.quick
def test_the_draw_follows_the_frontier_and_revisits_what_is_mastered():
    bench = adapting(levelled(), steps=120).run(rewards=passing(climbing))
    for steps, frontier in ((range(31, 51), 4), (range(101, 121), 7.5)):
        drawn = shares(bench, steps, lambda ticket: ticket.level)
        assert sum(share for level, share in drawn.items() if abs(level - frontier) <= 1.5) > 0.7
        assert 0.04 < sum(share for level, share in drawn.items() if level < frontier - 1.5) < 0.3
    assert bench.scheduler.course_figures()["a"]["progress_z"] > 3  # though its mean reward stays near a half


def test_at_a_cliff_the_first_unsolved_level_is_drawn_most():
    bench = adapting(levelled(), steps=30).run(rewards=passing(lambda ticket: ticket.level < 4))
    assert shares(bench, range(11, 31), lambda ticket: ticket.level)[4] > 0.7


def test_the_easiest_level_comes_first_but_one_that_never_improves_holds_no_other_back():
    bench = adapting(levelled(), steps=200).run(rewards=passing(lambda ticket: 0.5))
    assert shares(bench, range(1, 6), lambda ticket: ticket.level)[1] > 0.6
    late = shares(bench, range(161, 201), lambda ticket: ticket.level)
    assert max(late.values()) < 0.25


def test_without_levels_each_constant_group_halves_an_examples_chance():
    bench = adapting(lane(examples=400), steps=100, groups=20, max_epochs=3)
    bench.run(rewards=lambda ticket: (1, 0, 0, 0) if ticket.example < 100 else (0, 0, 0, 0))
    drawn = Counter(example < 100 for step in bench.examples() for _, example in step)
    assert drawn[True] == 300
    assert drawn[False] == pytest.approx(300 * (1 + 1 / 2 + (1 / 2 * 1 / 4 + 1 / 2 * 1 / 2)), rel=0.1)
    assert bench.scheduler.course_figures()["a"]["constant_examples"] == 300


def test_a_resume_and_a_rewind_both_continue_it_exactly():
    def start():
        return adapting(levelled("learning", 3), lane("noise", 20), steps=50, policy="in_order", max_staleness=0)

    rewards = passing(mixed)
    whole, resumed, rewound = start().run(rewards=rewards), start(), start().run(rewards=rewards, until=35)
    for step in (7, 20, 35):
        resumed.run(rewards=rewards, until=step)
        resumed.finish(first := min(resumed.open), rewards(resumed.open[first]))
        resumed.restart()

    def go_back(stored):
        earlier = reopened(whole.made(SealStep)[34].position, 35)
        for name in stored.__struct_fields__:
            setattr(stored, name, getattr(earlier, name))

    assert shares(whole, range(36, 51))["learning"] > 0.6
    assert resumed.run(rewards=rewards).examples() == whole.examples()
    assert rewound.restart(go_back).run(rewards=rewards).examples() == whole.examples()


def test_histories_follow_their_rows_and_end_with_the_code_that_rewarded_them():
    bench = adapting(spec := replace(lane(examples=3), code="old"), steps=9, groups=3, max_staleness=0)
    bench.run(rewards=lambda ticket: (ticket.example == 0, 0, 0, 0), until=1)
    stored = merge([bench.scheduler.snapshot()])
    move_examples(stored, bench.config, spec, 0, [1, REMOVED, 0].__getitem__)
    assert stored.streaks == {"a": {0: 1}}
    assert stored.tallies["a"][None].groups == 3
    policy = scheduling_policy(bench.config)
    after = merge([Scheduler(policy, [replace(spec, code="new")], seed=0, max_steps=9, stored=stored).snapshot()])
    assert not after.streaks
    assert not after.tallies


def only(histories, step, key, after=0):
    return {each: float(each == key or step <= after) for each in histories}


def returning(histories, step, value):
    return {"a": 1 / value} if isinstance(value, int | float) else value


def test_a_users_rules_get_the_step_and_their_settings():
    rules = {"mix": f"{__name__}:only", "mix_args": {"key": "b", "after": 2}, "share_floor": 0.5}
    rules |= {"difficulty": f"{__name__}:only", "difficulty_args": {"key": 2}}
    bench = adapting(lane("a"), levelled("b", 3), steps=6, curriculum=rules).run()
    assert [shares(bench, [step])["b"] for step in range(1, 7)] == [0.5, 0.5, 0.75, 0.75, 0.75, 0.75]
    assert shares(bench, range(1, 7), lambda ticket: ticket.level)[2] > 0.6


@pytest.mark.parametrize("value", [0, -1, float("nan"), {}, {"a": "1"}, [1]])
def test_a_rule_that_fails_is_named(value):
    with pytest.raises(ConfigError, match=r'curriculum.mix: ".*:returning" (raised Zero|returned).* for step 1'):
        adapting(lane(), steps=1, curriculum={"mix": f"{__name__}:returning", "mix_args": {"value": value}})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mix": "frontier"}, 'Set it to "progress"'),
        ({"difficulty_args": {"x": 1}}, "is for a rule of your own"),
        ({"mix": "fixed", "difficulty": "fixed"}, "nothing adapts"),
        ({"mix": "fixed", "share_floor": 0.5}, "limits an adaptive mix"),
    ],
)
def test_a_key_that_would_not_act_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        CurriculumConfig(**keys)


def test_an_environments_limits_need_an_adaptive_mix():
    with pytest.raises(ValueError, match='the share_ceiling of "a" limits an adaptive mix'):
        SchedulingConfig().check_lanes({"a": LaneConfig(share_ceiling=2)})
