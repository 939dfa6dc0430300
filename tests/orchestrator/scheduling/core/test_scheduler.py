import random
from collections import Counter
from statistics import fmean
from unittest.mock import ANY

import pytest

from contracts.config.scheduling import LaneConfig, SchedulingConfig
from inflight_common.errors import RunError
from orchestrator.scheduling.core.events import (
    DiscardGroup,
    EvalRequested,
    LaneSetAside,
    RolloutEnded,
    RolloutsFailed,
    SealStep,
    StartRollout,
    Tick,
    VersionPublished,
    VersionServed,
    WakeAt,
    Warn,
    WriteChunk,
)
from orchestrator.scheduling.core.scheduler import BURST, Scheduler
from orchestrator.scheduling.policies import scheduling_policy
from testkit.messages import names, naming
from testkit.scheduling.bench import Bench, lane

pytestmark = pytest.mark.quick


def started(decisions):
    return [(each.ticket.group_id, each.index) for each in decisions if isinstance(each, StartRollout)]


def test_a_slot_is_freed_by_its_rollout_and_not_by_its_group():
    bench = Bench(batch_size=4, max_inflight_rollouts=3)
    assert started(bench.decisions) == [(0, 0), (0, 1), (1, 0)]
    assert started(bench.send(RolloutEnded(0, 1))) == [(1, 1)]
    assert started(bench.send(RolloutEnded(1, 0))) == [(2, 0)]
    assert started(bench.send(RolloutEnded(1, 0))) == []


def test_a_straggler_is_overtaken_until_its_last_legal_step_and_then_waited_for():
    bench = Bench(batch_size=2, max_staleness=1)
    assert SealStep(1, 1, position=ANY) in bench.finish(1)
    bench.send(VersionServed(1))
    bench.finish(2)
    assert (bench.scheduler.sealed_step, bench.scheduler.idle_reason) == (1, "staleness")
    bench.finish(0)
    assert [[ticket.group_id for ticket in step] for step in bench.steps.values()] == [[1], [0], [2]]


def test_oversampling_evicts_the_straggler_instead():
    bench = Bench(batch_size=2, max_staleness=1, policy="oversample", surplus_ratio=0.5)
    assert list(bench.open) == [0, 1, 2]
    bench.finish(1)
    assert DiscardGroup(bench.tickets[0], "evicted") in bench.finish(2)
    assert bench.scheduler.sealed_step == 2


def test_only_in_order_gives_the_same_batches_whatever_finishes_first():
    def batches(policy, choose):
        lanes = lane("a", 7), lane("b", 11, weight=2)
        return Bench(*lanes, batch_size=8, policy=policy, max_steps=12).run(choose).examples()

    assert batches("in_order", min) == batches("in_order", max)
    assert batches("reserve", min) != batches("reserve", max)


@pytest.mark.parametrize("seed", range(5))
def test_no_share_drifts_by_a_group_among_more_lanes_than_a_batch_has_groups(seed):
    rng = random.Random(seed)
    weights = {f"env{number}": rng.choice([1, 1, 1, 3, 40]) for number in range(32)}
    bench = Bench(*(lane(name, weight=weight) for name, weight in weights.items()), batch_size=10, max_steps=60).run()
    counts, total = Counter(), sum(weights.values())
    for tickets in bench.steps.values():
        counts.update(ticket.env for ticket in tickets)
        assert len(tickets) == 5
        assert all(abs(counts[name] * total - weight * counts.total()) < total for name, weight in weights.items())


def test_whole_shares_are_exact_in_every_step():
    bench = Bench(lane("a", weight=0.5), lane("b", weight=0.3), lane("c", weight=0.2), batch_size=20, max_steps=30)
    for tickets in bench.run(max).steps.values():
        assert Counter(ticket.env for ticket in tickets) == {"a": 5, "b": 3, "c": 2}


@pytest.mark.parametrize("first_guess", [4, 200])
def test_batch_tokens_is_met_on_average_after_a_bad_first_guess_and_as_answers_grow(first_guess):
    def tokens(ticket):
        return (50 if ticket.env == "a" else 200) + ticket.version + ticket.group_id * 37 % 40

    bench = Bench(lane("a"), lane("b"), batch_tokens=3000, batch_size=first_guess, max_steps=100).run(tokens=tokens)
    sizes = [sum(map(tokens, tickets)) for tickets in bench.steps.values()]
    assert fmean(sizes) == pytest.approx(3000, rel=0.01)
    assert all(2600 < size < 3400 for size in sizes[50:])


def test_a_constant_group_is_replaced_until_the_budget_is_spent_and_a_restart_keeps_the_count():
    bench = Bench(batch_size=2, max_staleness=0, dynamic_sampling=True, max_replacements=2)
    bench.finish(0, rewards=(0.5, 0.5))
    bench.restart()
    bench.finish(1, rewards=(0.5, 0.5))
    assert [each.reason for each in bench.made(DiscardGroup)] == ["constant"] * 2
    assert WriteChunk(1, 0, (2,)) in bench.finish(2, rewards=(0.5, 0.5))
    assert names(bench.made(Warn)[0].message, 3, "constant groups")


def test_only_the_failed_rollout_runs_again_and_bystanders_are_not_charged():
    bench = Bench(batch_size=2, max_staleness=0, max_retries=1)
    for _ in range(3):
        assert started(bench.send(RolloutsFailed(0, (1,), charged=False))) == [(0, 1)]
    assert started(bench.send(RolloutsFailed(0, (1,)))) == [(0, 1)]
    assert started(bench.send(RolloutsFailed(0, (1,)))) == [(1, 0), (1, 1)]
    assert bench.made(DiscardGroup) == [DiscardGroup(bench.tickets[0], "failed")]


def test_chunks_stream_only_to_a_trainer_that_is_idle():
    bench = Bench(batch_size=8, min_chunk_groups=2)
    for group in range(7):
        bench.finish(group)
    assert bench.made(WriteChunk) == [WriteChunk(1, 0, (0, 1)), WriteChunk(1, 1, (2, 3))]
    assert WriteChunk(2, 0, (4, 5, 6)) in bench.send(VersionPublished(1))


def test_a_rate_spaces_starts_and_holds_up_no_other_lane():
    bench = Bench(lane("slow", max_rollouts_per_s=0.5), lane("free"), batch_size=4, max_staleness=0)
    assert Counter(each.ticket.env for each in bench.made(StartRollout)) == {"slow": 1, "free": 2}
    assert (bench.made(WakeAt), bench.scheduler.idle_reason) == ([WakeAt(2)], "env_limit")
    bench.now_s = 1.999
    assert bench.send(Tick()) == [WakeAt(2)]
    bench.now_s = 2
    assert len(started(bench.send(Tick()))) == 1


def test_a_lane_that_keeps_up_with_ease_waits_until_its_place_is_near():
    bench = Bench(batch_size=2, max_staleness=4)
    for version in range(1, 20):
        bench.now_s += 1
        for group in list(bench.open):
            bench.finish(group)
        bench.now_s += 99
        bench.send(VersionPublished(version))
        bench.send(VersionServed(version))
    assert [step - 1 - bench.steps[step][0].version for step in (5, 19)] == [4, 1]
    assert bench.scheduler.idle_reason == "just_in_time"


def test_an_evaluation_takes_freed_slots_first_and_leaves_training_ids_alone():
    bench = Bench(batch_size=4, max_inflight_rollouts=1)
    assert bench.send(EvalRequested(0, "held-out", examples=1, size=1)) == []
    assert started(bench.send(RolloutEnded(0, 0))) == [(-1, 0)]
    assert started(bench.send(RolloutEnded(-1, 0))) == [(0, 1)]
    assert started(bench.send(RolloutEnded(0, 1))) == [(1, 0)]


def test_evaluations_run_without_any_training_within_their_own_caps():
    scheduler = Scheduler(scheduling_policy(SchedulingConfig()), [], seed=0, max_steps=None)
    assert scheduler.finished
    request = EvalRequested(7, "a", 5, 1, LaneConfig(max_inflight_rollouts=2))
    assert started(scheduler.handle(request, 0)) == [(-1, 0), (-2, 0)]
    assert scheduler.handle(VersionServed(7), 0) == []


def test_the_places_of_a_lane_that_is_set_aside_go_to_the_others_until_a_restart():
    bench = Bench(lane("a"), lane("b"), batch_size=4, max_staleness=1)
    bench.finish(0)
    bench.send(LaneSetAside("a"))
    bench.run(until=3)
    assert [sorted(env for env, _ in step) for step in bench.examples()] == [["a", "b"], ["b", "b"], ["b", "b"]]
    with pytest.raises(RunError, match=naming("every environment", "set aside")):
        bench.send(LaneSetAside("b"))
    bench.restart()
    assert sorted(env for env, _ in bench.run(until=7).examples()[-1]) == ["a", "b"]


def test_many_free_slots_fill_in_bursts_each_of_which_asks_for_the_next():
    slots = 2 * BURST + 10
    config = SchedulingConfig(batch_size=2 * slots, rollouts_per_example=2, max_inflight_rollouts=slots)
    scheduler = Scheduler(scheduling_policy(config), [lane()], seed=0, max_steps=None)
    assert (scheduler.handle(VersionServed(0), 7)[-1], scheduler.inflight) == (WakeAt(7), BURST)
    assert (scheduler.handle(Tick(), 8)[-1], scheduler.inflight) == (WakeAt(8), 2 * BURST)
    assert scheduler.handle(RolloutEnded(0, 0), 8) == []
    assert (len(scheduler.handle(Tick(), 9)), scheduler.inflight) == (11, slots)
