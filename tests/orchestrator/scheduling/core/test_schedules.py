from collections import Counter

import pytest

from inflight_common.errors import RunError
from orchestrator.scheduling.core.events import EvalRequested, LaneSetAside, Warn
from testkit.messages import names
from testkit.scheduling.bench import Bench, lane


def counts(bench, env):
    return [Counter(ticket.env for ticket in tickets)[env] for tickets in bench.steps.values()]


def crossing(**keys):
    return Bench(lane("a", weight=[[2, 4], [6, 0]]), lane("b", weight=[[2, 0], [6, 4]]), batch_size=8, **keys)


@pytest.mark.parametrize("choose", [min, max])
def test_a_schedule_runs_straight_between_its_points_and_is_flat_beyond(choose):
    assert counts(crossing(max_steps=8).run(choose), "a") == [4, 4, 3, 2, 1, 0, 0, 0]


@pytest.mark.parametrize("stop", range(1, 7))
def test_a_restart_goes_on_with_the_same_examples(stop):
    whole = crossing(max_steps=8, policy="in_order").run()
    assert crossing(max_steps=8, policy="in_order").run(until=stop).restart().run().examples() == whole.examples()


def test_after_a_pause_an_environment_goes_on_where_it_stopped():
    paused = lane("a", examples=6, weight=[[3, 1], [4, 0], [6, 0], [7, 1]])
    bench = Bench(paused, lane("b"), batch_size=4, max_steps=9).run()
    assert counts(bench, "a") == [1, 1, 1, 0, 0, 0, 1, 1, 1]
    assert sorted(example for step in bench.examples() for env, example in step if env == "a") == list(range(6))


@pytest.mark.parametrize(("weight", "expected"), [(0, [0, 0]), ([[1, 1], [2, 0]], [1, 0, 0])])
def test_max_epochs_does_not_wait_for_an_environment_that_is_at_0_for_good(weight, expected):
    bench = Bench(lane("a", weight=weight), lane("b", examples=4), batch_size=4, max_epochs=1).run()
    assert counts(bench, "a") == expected
    assert sum(counts(bench, "b")) == 4
    assert not bench.made(Warn)
    assert bench.restart().scheduler.finished


def test_the_next_mix_comes_early_if_the_present_one_runs_out():
    later = [lane(name, weight=[[49, 0], [50, weight]]) for name, weight in (("b", 3), ("c", 1))]
    bench = Bench(lane("a", examples=4), *later, batch_size=8, max_epochs=1, max_steps=3).run()
    assert [counts(bench, env) for env in "abc"] == [[4, 0, 0], [0, 3, 3], [0, 1, 1]]
    assert names(bench.made(Warn)[0].message, '"a"', "max_epochs")


def test_setting_aside_the_only_environment_that_lasts_stops_the_run():
    crossing(max_steps=5).send(LaneSetAside("b"))
    with pytest.raises(RunError, match="to the end of the run"):
        crossing(max_steps=6).send(LaneSetAside("b"))


def test_a_group_knows_its_step_and_an_evaluation_its_version():
    bench = Bench(batch_size=4, max_steps=6, policy="in_order").run(max)
    assert all(ticket.step == step for step, tickets in bench.steps.items() for ticket in tickets)
    assert bench.send(EvalRequested(6, "a", 1, 1))[-1].ticket.step == 6
