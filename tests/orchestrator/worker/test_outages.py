"""An environment whose judge or server is down, under the real scheduler, driver and workers."""

import asyncio
import os
import signal
from contextlib import ExitStack

import pytest

from inflight_common.errors import RunError
from inflight_common.host.network import free_port
from inflight_common.runtime.process import python_command
from inflight_rl.env import Env
from testkit import ROOT
from testkit.frameworks.servers import listening
from testkit.workers import Table, collect_step, json_lines
from tests.orchestrator.worker.test_failures import ECHO, counts, faulty, rewards, until


def examples(step):
    return sorted(encoded.group.example_id for encoded in step.groups)


def test_finished_rollouts_wait_for_their_judge_and_none_is_generated_again(sleeper, tmp_path):
    port, path = free_port(), tmp_path / "questions.csv"
    path.write_text("question,answer\n" + "".join(f"q{number},a\n" for number in range(4)))
    args = {"path": str(path), "grader": "judge", "judge_model": "any", "judge_url": f"http://127.0.0.1:{port}/v1"}

    async def start_the_judge_late(_):
        await until(lambda: len(json_lines(tmp_path / "failures.jsonl")) > 16)
        judge.enter_context(listening(python_command("testkit.judge", str(port)), port, cwd=ROOT))

    with ExitStack() as judge:
        step = collect_step(tmp_path, sleeper, [{"id": "qa", "args": args}], start_the_judge_late, max_retries=0)
    assert (counts(step), examples(step), rewards(step)) == ({}, [0, 1, 2, 3], [1] * 8)
    assert step.metrics["outage_retries"] > 0
    assert sleeper.state()["calls"] == 8


def test_rollouts_whose_server_is_down_run_again_for_free(sleeper, tmp_path):
    async def come_back_late(_):
        await until(lambda: len(json_lines(tmp_path / "failures.jsonl")) > 16)
        (tmp_path / "go").touch()

    step = collect_step(tmp_path, sleeper, [faulty("served", folder=str(tmp_path))], come_back_late, max_retries=0)
    assert (counts(step), examples(step)) == ({}, [0, 1, 2, 3])
    assert step.metrics["outage_retries"] == len(step.failures)


@pytest.mark.parametrize("on_failure", ["stop", "set_aside"])
def test_an_outage_past_its_deadline_stops_the_run_or_sets_the_environment_aside(sleeper, tmp_path, on_failure):
    down = {"id": ECHO, "name": "down", "args": {"faults": {"all": "judge_down"}}}
    envs = [{**down, "outage_timeout_s": 1, "on_failure": on_failure}, {"id": ECHO}]
    if on_failure == "stop":
        with pytest.raises(RunError, match=r"(?s)down .*failing.* 1 s.*the judge is down"):
            collect_step(tmp_path, sleeper, envs, max_retries=0)
    else:
        step = collect_step(tmp_path, sleeper, envs, max_retries=0)
        assert len(step.of(ECHO)) == len(step.groups) == 4
        assert step.metrics["env"]["down"]["set_aside"] == 1


@pytest.mark.anyio
async def test_a_rollout_that_met_an_outage_is_scored_when_the_rest_of_its_group_ends(tmp_path):
    failed = asyncio.Event()

    async def script(_):
        if next(waits):
            await failed.wait()
            await asyncio.sleep(0.05)
        return "a"

    async def judge():
        if not failed.is_set():
            failed.set()
            raise ConnectionError("the judge is down")
        return 1

    waits = iter([False, True])
    table = Table(tmp_path, Env(["0"], rewards=judge), script)
    assert [rollout.reward for rollout in await table.rollouts(size=2)] == [1, 1]


def test_no_group_goes_to_a_worker_that_is_loading_again(sleeper, tmp_path):
    async def kill_one(processes):
        await until(lambda: sleeper.state()["calls"] >= 4)
        (tmp_path / "slow").touch()
        os.kill(processes.alive()[0].pid, signal.SIGKILL)
        await until(lambda: sleeper.state()["calls"] >= 32)

    env = {**faulty("slow_to_reload", folder=str(tmp_path)), "workers": 2}
    step = collect_step(tmp_path, sleeper, [env], kill_one, batch_size=32, max_inflight_rollouts=4)
    assert (counts(step), rewards(step)) == ({"worker_restarts": 1}, [1] * 32)
