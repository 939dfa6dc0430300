import os
from types import SimpleNamespace

import pytest

from contracts.store.processes import Processes
from inflight_common.errors import RunError
from inflight_common.runtime import waiting

pytestmark = pytest.mark.quick


def test_a_replay_may_outlast_the_deadline_as_long_as_each_of_its_steps_keeps_it(tmp_path, monkeypatch):
    clock, processes = SimpleNamespace(now=0.0), Processes(tmp_path)
    monkeypatch.setattr(waiting, "clock", SimpleNamespace(now=lambda: clock.now))
    wait = waiting.Wait("the trainer to publish step 20", 100, "", processes.trainer_step)
    with processes.hold_for(os.getpid(), "rank", "rank-0") as listing:

        def spend(seconds, step):
            listing.update(step=step)
            for _ in range(seconds):
                clock.now += 1
                wait.check()

        for step in range(11, 20):
            spend(70, step)
        spend(60, 20)
        spend(20, None)  # a restart that gets no further is no progress
        with pytest.raises(RunError, match="gave up after 101 s"):
            spend(30, 20)
