"""Edits of the data between starts, with the real scheduler and the real record of rows."""

import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from orchestrator.protocol.fingerprints import Rows, each_content
from orchestrator.scheduling.core.events import ExampleUnusable, VersionServed
from orchestrator.scheduling.core.journal import LaneState
from orchestrator.scheduling.core.order import Order, pack
from orchestrator.scheduling.log.rows import follow_edits
from orchestrator.worker.fingerprinting import _hashes
from testkit.messages import names, naming
from testkit.scheduling.bench import Bench, lane

pytestmark = pytest.mark.quick


def hashed(rows):
    rows = [row if isinstance(row, dict) else {"example_id": at, "prompt": row} for at, row in enumerate(rows)]
    return Rows(len(rows), b"sample", *_hashes(rows, len(rows)))


class Edited:
    """A run of one environment, which knows what it trained on by the rows themselves."""

    def __init__(self, path, rows, **keys):
        self.config = Config.model_validate({"output_dir": path, "model": {"name": "m"}})
        self.folder, self.trained, self._row_of = RunFolder.claim(self.config), [], {}
        self.bench = Bench(lane(examples=len(rows)), **{"batch_size": 4, "max_epochs": 1, **keys})
        self.config = self.config.model_copy(update={"orchestrator": self.bench.config})
        self.resume(rows)

    def resume(self, rows, held_out=(), fingerprints=None, **changes):
        def edit(stored):
            lanes = [replace(self.bench.lanes[0], examples=len(rows), **changes)]
            evaluated = set(each_content(hashed(held_out).contents))
            loaded = {"a": fingerprints or hashed(rows)}
            self.bench.lanes = follow_edits(self.folder, self.config, stored, lanes, loaded, evaluated)

        self.rows = rows
        self.bench.restart(edit)
        return self

    def run(self, until=None, choose=min, usable=lambda row: True, lasting=True):
        bench = self.bench
        while not bench.scheduler.finished and bench.scheduler.sealed_step < (until or 10**9):
            ticket = bench.open[choose(bench.open)]
            self._row_of[ticket.group_id] = self.rows[ticket.example]
            if usable(self.rows[ticket.example]):
                bench.finish(ticket.group_id)
            else:
                bench.send(ExampleUnusable(ticket.group_id, lasting))
            bench.send(VersionServed(bench.scheduler.sealed_step))
        self.trained = [self._row_of[ticket.group_id] for step in bench.steps.values() for ticket in step]
        return self


def letters(count, start=0):
    return [f"q{number}" for number in range(start, start + count)]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_edits_an_epoch_trains_each_row_as_often_as_it_stands(tmp_path, seed):
    rng = random.Random(seed)
    twins = ["twin"] * 3
    rows, spare = letters(30), letters(20, 30)
    run = Edited(tmp_path, rows + twins, policy=rng.choice(["reserve", "in_order"]))
    for step in (2, 4, 5, 8):
        run.run(step, lambda ids: rng.choice(sorted(ids)))
        for source, target in [(rows, spare), (spare, rows)]:  # so some rows leave, and come back later
            for _ in range(rng.randrange(5)):
                target.append(source.pop(rng.randrange(len(source))))
        run.resume(rng.sample(rows + twins, len(rows) + 3))
    before = Counter(run.trained)
    assert Counter(run.run().trained) == Counter(rows + twins) | before
    assert max(count for row, count in before.items() if row != "twin") == 1


def test_a_shuffle_keeps_every_epoch_whole(tmp_path):
    run = Edited(tmp_path, letters(20), max_epochs=3)
    for step in (3, 9, 14, 20):
        run.run(step, max).resume(random.Random(step).sample(letters(20), 20))
    assert Counter(run.run().trained) == dict.fromkeys(letters(20), 3)


def test_added_rows_are_mixed_into_the_rest_of_the_epoch(tmp_path):
    run = Edited(tmp_path, letters(200)).run(2).resume(letters(400)).run(52)
    assert 35 < len(set(run.trained) & set(letters(200, 200))) < 65


def test_rows_of_one_content_are_told_apart_by_their_ids(tmp_path):
    rows = [{"example_id": f"task-{number}", "kind": "sandbox"} for number in range(20)]
    run = Edited(tmp_path, rows).run(3).resume(rows[::-1]).run()
    assert Counter(row["example_id"] for row in run.trained) == Counter(row["example_id"] for row in rows)


def test_unusable_rows_come_back_when_the_conditions_change_and_only_then(tmp_path):
    run = Edited(tmp_path, letters(20)).run(usable=lambda row: row < "q2")
    assert run.resume(letters(20)).bench.scheduler.finished
    assert sorted(run.resume(letters(20)[::-1], conditions="roomier").run().trained) == sorted(letters(20))


def test_rows_that_a_server_had_no_room_for_come_back_at_the_next_start(tmp_path):
    run = Edited(tmp_path, letters(20)).run(usable=lambda row: row < "q2", lasting=False)
    assert sorted(run.resume(letters(20)).run().trained) == sorted(letters(20))


def test_held_out_rows_that_were_trained_on_are_counted(tmp_path, logged):
    run = Edited(tmp_path, letters(20)).run(3)
    held_out = [*run.trained[:2], next(row for row in letters(20) if row not in run.trained)]
    run.resume([row for row in letters(20) if row not in held_out], held_out)
    assert names("".join(logged), "2 of", "held out")


@pytest.mark.parametrize("loss", [shutil.rmtree, lambda path: next(path.glob("*/*.bin")).write_text("torn")])
def test_a_run_with_no_record_of_its_rows_makes_one_unless_their_number_has_changed(tmp_path, loss):
    run = Edited(tmp_path, letters(20)).run(3)
    run.folder.weights.folder(1).mkdir(parents=True)
    loss(run.folder.examples)
    with pytest.raises(ConfigError, match=naming(20, 19, "training examples", "no record")):
        run.resume(letters(19))
    run.resume(letters(20)).resume(letters(22)[::-1])
    assert sorted(run.run().trained) == sorted(letters(22))


def test_rows_made_on_demand_go_on_by_position(tmp_path, logged):
    run = Edited(tmp_path, letters(20)).run(3).resume(letters(20), fingerprints=Rows(20, b"other"))
    assert "by their positions" in "".join(logged)
    run.folder.weights.folder(1).mkdir(parents=True)
    with pytest.raises(ConfigError, match="made on demand"):
        run.resume(letters(30), fingerprints=Rows(30, b"other"))
    assert sorted(run.resume(letters(20), fingerprints=Rows(20, b"other")).run().trained) == sorted(letters(20))


def test_the_order_after_an_edit_needs_no_list_of_the_rest():
    order = Order("a", LaneState(10**12, []), 0, pack([0, 5, 10**12 - 1, 10**12 + 3]))
    assert order.size == 10**12 - 3
    assert len({order[position] for position in range(100)} - {0, 5}) == 100
