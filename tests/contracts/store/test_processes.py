import threading

import pytest

from contracts.store import processes as listings
from contracts.store.processes import Processes
from inflight_common.errors import ConfigError, RunError
from inflight_common.runtime.waiting import Wait
from inflight_common.runtime.watchdog import Watchdog

pytestmark = pytest.mark.quick


@pytest.fixture
def processes(tmp_path):
    return Processes(tmp_path / "processes")


def test_a_reader_sees_what_a_process_waits_for_and_the_error_says_for_how_long(processes):
    def shown():
        (trainer,) = processes.overview()
        return trainer.waiting.get("a batch from the orchestrator")

    with processes.hold("trainer"):
        Wait("a batch from the orchestrator", 60, "").block_until(shown)
        Wait("the listing to follow", 60, "").block_until(lambda: not shown())
    with pytest.raises(RunError, match=r"\d+ s .*a batch from the orchestrator.*Start it\."):
        Wait("a batch from the orchestrator", 0.01, "Start it.").block_until(bool)


def test_a_holder_that_is_on_its_way_out_is_waited_for(processes):
    holding = processes.hold_for(1, "trainer", "trainer")
    holding.__enter__()
    threading.Timer(0.7, holding.__exit__, [None] * 3).start()
    with processes.hold("trainer"):
        assert [each.pid for each in processes.alive()] != [1]


def test_a_holder_that_is_frozen_is_named(processes, monkeypatch):
    monkeypatch.setattr(listings, "_LEAVING_S", 0.1)
    with processes.hold_for(1, "trainer", "trainer"), pytest.raises(ConfigError, match=r"a frozen trainer \(pid 1 on"):
        processes.wait_until_gone(bool)


def test_time_in_which_the_observer_stood_still_too_is_no_silence(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("inflight_common.runtime.clock.now", lambda: clock[0])
    watchdog = Watchdog(10, lambda: False)
    for seconds, frozen in [(0, False), (3600, False), *[(1, False)] * 8, (1, True)]:
        clock[0] += seconds
        watchdog.look(beat=1)
        assert watchdog.frozen == frozen
    watchdog.look(beat=2)
    assert not watchdog.frozen
