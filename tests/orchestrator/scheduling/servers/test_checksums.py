"""Live weights have to change whenever the published ones do."""

import anyio
import pytest

from inflight_common.errors import RunError
from inflight_common.runtime import clock
from orchestrator.scheduling.servers.checksums import LiveWeightsCheck
from testkit.workers import caught_warnings

pytestmark = pytest.mark.quick

ONE = {"model.safetensors": "1"}
TWO = {"model.safetensors": "2"}
THREE = {"model.safetensors": "3"}


def follow(updates, share=1.0, hashing=lambda: None):
    """Each update is what was published, and what the server then says. Returns the versions that it was asked at."""
    check, asked = LiveWeightsCheck("url", share), []

    async def run():
        for version, (published, live) in enumerate(updates, 1):

            async def ask(version=version, live=live):
                asked.append(version)
                hashing()
                return live

            await check.check(version, published, ask)

    anyio.run(run)
    return asked


def test_weights_that_stay_the_same_under_new_files_stop_the_run():
    with pytest.raises(RunError, match=r"sync is dead.* version 3.* version 2"):
        follow([(ONE, {"dp0:w": "a"}), (TWO, {"dp0:w": "b"}), (THREE, {"dp0:w": "b"})])


def test_a_step_that_changed_nothing_or_only_the_files_layout_is_no_dead_sync():
    sharded = {"model-1.safetensors": "4", "model-2.safetensors": "5"}
    assert follow([(published, {"dp0:w": "a"}) for published in (ONE, ONE, sharded)]) == [1, 3]


def test_one_copy_that_stays_behind_stops_the_run_but_copies_that_divide_experts_may_differ():
    with pytest.raises(RunError, match="sync is dead"):
        follow([(ONE, {"dp0:w": "a", "dp1:w": "a"}), (TWO, {"dp0:w": "b", "dp1:w": "a"})])
    assert follow([(ONE, {"dp0:w": "a", "dp1:w": "b"}), (TWO, {"dp0:w": "c", "dp1:w": "b"})]) == [1, 2]


def test_a_server_that_cannot_tell_is_named_once():
    with caught_warnings() as warnings:
        assert follow([(ONE, None), (TWO, None)]) == [1]
    assert len(warnings) == 1


@pytest.mark.parametrize(("share", "asked"), [(1, list(range(1, 26))), (0.5, [1, 2, 12, 22]), (0.02, [1, 2])])
def test_slow_hashing_keeps_to_its_share_once_a_change_was_seen(monkeypatch, share, asked):
    now = [0.0]
    monkeypatch.setattr(clock, "now", lambda: now[0])

    def updates():  # one a second, and hashing takes ten
        for version in range(25):
            now[0] += 1
            yield {"model.safetensors": str(version)}, {"dp0:w": str(version)}

    assert follow(updates(), share, lambda: now.__setitem__(0, now[0] + 10)) == asked
