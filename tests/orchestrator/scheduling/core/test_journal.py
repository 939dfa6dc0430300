from itertools import chain

import msgspec
import pytest

from inflight_common.errors import ConfigError, DamagedFileError
from orchestrator.scheduling.core.events import Record, SealStep, VersionServed
from orchestrator.scheduling.core.journal import merge, reopened
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.policies import scheduling_policy
from testkit.scheduling.bench import Bench, lane

pytestmark = pytest.mark.quick


def restore(bench, snapshot):
    return Scheduler(scheduling_policy(bench.config), bench.lanes, seed=0, max_steps=None, stored=merge([snapshot]))


def test_scored_groups_survive_a_restart_and_the_others_run_again():
    bench = Bench(batch_size=6, max_staleness=0)
    bench.finish(1)
    in_flight = dict(bench.open)
    bench.restart()
    assert bench.scheduler.held_groups() == {1}
    assert bench.open == in_flight


def test_restarts_do_not_change_the_batches_in_order():
    def bench():
        return Bench(lane("a", 5), lane("b", 9, weight=1.7), batch_size=6, policy="in_order", max_steps=15)

    disturbed = bench()
    for step in (3, 6, 12):
        disturbed.run(until=step).restart()
    assert disturbed.run(max).examples() == bench().run().examples()


@pytest.mark.parametrize("keys", [{}, {"min_chunk_groups": 1}, {"policy": "in_order"}, {"batch_tokens": 30}])
def test_from_the_position_of_any_seal_each_example_is_still_trained_once(keys):
    def bench():
        return Bench(lane("a", 12), lane("b", 21, weight=1.7), batch_size=6, max_epochs=1, **keys)

    first = bench().run(max)  # the newest ends first, so one event seals several steps
    for seal in first.made(SealStep):
        again = bench()
        stored = reopened(seal.position, seal.step)
        again.scheduler, again.open = (
            Scheduler(scheduling_policy(again.config), again.lanes, seed=0, max_steps=None, stored=stored),
            {},
        )
        again.send(VersionServed(seal.step))
        steps = first.examples()[: seal.step] + again.run().examples()
        assert sorted(chain(*steps)) == sorted(chain(*first.examples()))
        for step, tickets in again.steps.items():
            assert all(max(seal.step, step - 3) <= ticket.version < step for ticket in tickets)


def test_snapshots_and_entries_do_not_grow_with_the_steps():
    bench = Bench(lane(examples=50), batch_size=4)
    sizes = []
    for step in (300, 900):  # late enough that its numbers take as many bytes
        bench.run(until=step)
        sizes.append(len(bench.scheduler.snapshot()) + max(len(each.entry) for each in bench.made(Record)[-30:]))
    assert sizes[1] <= sizes[0] + 10


def test_a_damaged_snapshot_and_a_newer_one_are_told_apart():
    bench = Bench(batch_size=4)
    with pytest.raises(DamagedFileError):
        restore(bench, bench.scheduler.snapshot()[:-5])
    with pytest.raises(ConfigError, match="Upgrade"):
        restore(bench, msgspec.msgpack.encode({"format": 2, "lanes": "laid out anew"}))
