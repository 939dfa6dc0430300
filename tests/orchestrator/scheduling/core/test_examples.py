from collections import Counter
from unittest.mock import ANY

import pytest

from contracts.config.scheduling import PoolsConfig
from inflight_common.errors import RunError
from orchestrator.scheduling.core.events import ExampleUnusable, RolloutsFailed, SealStep, VersionServed, Warn
from orchestrator.scheduling.core.order import shuffled
from testkit.messages import naming
from testkit.scheduling.bench import Bench, lane

pytestmark = pytest.mark.quick


def drawn(bench):
    return [example for step in bench.examples() for _, example in step]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(position, count, b"key") for position in range(count)) == list(range(count))


def test_every_example_is_about_as_likely_to_come_first():
    firsts = Counter(shuffled(0, 10, b"%d" % key) for key in range(3000))
    assert all(230 < firsts[example] < 370 for example in range(10))


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(seed):
        return drawn(Bench(lane(examples=20), batch_size=10, max_epochs=2, seed=seed).run())

    assert order(0) == order(0) != order(1)
    assert order(0)[:20] != order(0)[20:]
    assert sorted(order(0)[:20]) == sorted(order(0)[20:]) == list(range(20))


@pytest.mark.parametrize(("examples", "sizes"), [(5, [4, 4, 2]), (4, [4, 4])])
def test_the_last_epoch_drains_into_a_last_batch_and_stays_finished(examples, sizes):
    bench = Bench(lane(examples=examples), batch_size=8, max_epochs=2).run(max)
    assert [len(step) for step in bench.examples()] == sizes
    assert [seal.ends_data for seal in bench.made(SealStep)] == [False] * (len(sizes) - 1) + [True]
    bench.restart()
    assert bench.scheduler.finished
    assert not bench.open


def test_the_data_can_end_with_an_empty_step():
    bench = Bench(lane(examples=2), batch_size=2, max_epochs=1, max_retries=0)
    bench.finish(0)
    assert SealStep(2, chunks=0, ends_data=True, position=ANY) in bench.send(ExampleUnusable(1))


def run_with_failures(bench, fails):
    """Returns the tickets of the groups that failed."""
    failed = []
    while not bench.scheduler.finished:
        if fails(ticket := bench.open[min(bench.open)]):
            failed.append(ticket)
            bench.send(RolloutsFailed(ticket.group_id, (0,), final=True))
        else:
            bench.finish(ticket.group_id)
        bench.send(VersionServed(bench.scheduler.sealed_step))
    return failed


def test_the_examples_of_failed_groups_are_drawn_again_at_the_end_of_the_epoch():
    bench = Bench(lane(examples=20), batch_size=4, max_epochs=1, max_retries=0)
    failed = run_with_failures(bench, lambda ticket: ticket.group_id < 7)
    assert sorted(drawn(bench)) == list(range(20))
    assert {each.example for each in bench.tickets.values() if each.retried} == {each.example for each in failed}


def test_an_example_that_always_fails_is_tried_ever_more_seldom_and_again_at_a_start():
    bench = Bench(lane(examples=10), batch_size=4, max_staleness=0, max_epochs=12)
    assert len(run_with_failures(bench, lambda ticket: ticket.example == 3)) == 3
    assert Counter(drawn(bench)) == dict.fromkeys({*range(10)} - {3}, 12)
    assert bench.scheduler.gauges()["a"]["pool_failing"] == 1
    assert "position 3" in bench.made(Warn)[0].message
    assert 3 in drawn(bench.restart().run())


def test_failures_of_a_wholly_broken_environment_are_not_excused_as_retries():
    bench = Bench(lane(examples=2), batch_size=2, max_retries=0)
    for _ in range(20):
        bench.send(RolloutsFailed(min(bench.open), (0,)))
    assert bench.open
    assert not any(ticket.retried for ticket in bench.tickets.values())


def test_the_longer_list_takes_over_when_the_shorter_has_had_its_epochs():
    bench = Bench(lane("short", 2), lane("long", 10), batch_size=8, max_epochs=1).run()
    assert [Counter(env for env, _ in step)["short"] for step in bench.examples()] == [2, 0, 0]
    assert [len(step) for step in bench.examples()] == [4, 4, 4]
    assert ['"short" has reached max_epochs' in warning.message for warning in bench.made(Warn)] == [True]


def test_pools_exclude_examples_and_readmit_their_share_across_a_restart():
    def rewards(ticket):
        return [(1, 1), (0, 0), (0, 1)][ticket.example // 200]

    pools = PoolsConfig(easy_reward=0.9, hard_reward=0.1, hard_share=0.25)
    bench = Bench(lane(examples=600, pools=pools), batch_size=40, max_staleness=0, max_epochs=2)
    bench.run(rewards=rewards, until=30).restart()
    gauges = bench.scheduler.gauges()["a"]
    assert (gauges["pool_easy"], gauges["pool_hard"], gauges["pool_normal"]) == (200, 200, 200)
    second_epoch = Counter(example // 200 for example in drawn(bench.run(rewards=rewards))[600:])
    assert (second_epoch[0], second_epoch[2]) == (0, 200)
    assert 30 < second_epoch[1] < 70


def test_a_lane_whose_examples_are_all_easy_gets_them_back():
    bench = Bench(lane(examples=3, pools=PoolsConfig(easy_reward=1)), batch_size=2, max_staleness=0, max_steps=9)
    assert Counter(drawn(bench.run(rewards=lambda ticket: (1, 1)))) == {0: 3, 1: 3, 2: 3}
    assert "readmitted" in bench.made(Warn)[0].message


def test_an_unusable_example_is_not_drawn_again():
    bench = Bench(lane(examples=3), batch_size=2, max_inflight_rollouts=2, max_staleness=5, max_steps=10)
    unusable = bench.open[0].example
    bench.send(ExampleUnusable(0))
    assert set(drawn(bench.run())) == {0, 1, 2} - {unusable}


def test_the_run_stops_when_no_example_is_usable():
    bench = Bench(lane(examples=2), batch_size=2, max_staleness=0)
    bench.send(ExampleUnusable(0))
    with pytest.raises(RunError, match=naming("2 examples", '"a"', "usable")):
        bench.send(ExampleUnusable(1))
