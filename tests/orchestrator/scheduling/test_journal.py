import msgspec
import pytest

from contracts.errors import ConfigError, DamagedFileError
from orchestrator.scheduling import Scheduler
from orchestrator.scheduling.events import Record
from tests.support.scheduling.bench import Bench, lane


def restore(bench, snapshot, lanes=None):
    return Scheduler.restore(bench.config, lanes or bench.lanes, snapshot, [], seed=0, max_steps=None)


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


def test_snapshots_and_entries_do_not_grow_with_the_steps():
    bench = Bench(lane(examples=50), batch_size=4)
    sizes = []
    for step in (300, 900):  # late enough that its numbers take as many bytes
        bench.run(until=step)
        sizes.append(len(bench.scheduler.snapshot()) + max(len(each.entry) for each in bench.made(Record)[-30:]))
    assert sizes[1] <= sizes[0] + 10


def test_a_changed_list_of_examples_is_refused():
    bench = Bench(lane(examples=50), batch_size=4)
    with pytest.raises(ConfigError, match='began with 50 examples of "a", and now has 49'):
        restore(bench, bench.scheduler.snapshot(), [lane(examples=49)])


def test_a_damaged_snapshot_and_a_newer_one_are_told_apart():
    bench = Bench(batch_size=4)
    with pytest.raises(DamagedFileError):
        restore(bench, bench.scheduler.snapshot()[:-5])
    with pytest.raises(ConfigError, match="Upgrade"):
        restore(bench, msgspec.msgpack.encode({"format": 2, "lanes": "laid out anew"}))
