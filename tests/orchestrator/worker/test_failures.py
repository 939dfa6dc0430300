"""Real workers that hang, crash and are killed, under the real scheduler and driver."""

import os
import signal

import anyio
import pytest

from inflight_common.errors import ConfigError, RunError
from testkit.messages import naming
from testkit.workers import collect_step, json_lines

ECHO = "testkit.envs.echo"
COUNTS = ("failures", "timeouts", "replaced", "worker_restarts")


def faulty(kind, **args):
    return {"id": "tests.orchestrator.worker.faulty", "args": {"kind": kind, **args}}


async def until(done):
    with anyio.fail_after(120):
        while not done():
            await anyio.sleep(0.02)


def counts(step):
    return {name: step.metrics[name] for name in COUNTS if step.metrics[name]}


def rewards(step):
    return sorted(rollout.reward for encoded in step.groups for rollout in encoded.group.rollouts)


def test_one_rollout_in_128_that_never_returns_is_timed_out_replaced_and_counted(sleeper, tmp_path):
    env = {**faulty("once", trouble="hang", folder=str(tmp_path)), "rollout_timeout_s": 3}
    step = collect_step(tmp_path, sleeper, [env], batch_size=128, max_inflight_rollouts=8)
    assert (step.metrics["timeouts"], rewards(step)) == (len(step.failures), [1] * 128)
    [hung] = [failure for failure in step.failures if len(failure["messages"]) == 2]
    assert hung["cause"] == "it outlasted rollout_timeout_s = 3"
    assert "faulty.py" in hung["traceback"]


def test_an_environment_may_name_a_penalty_for_timeouts(sleeper, tmp_path):
    hanging = {**faulty("once", trouble="hang", folder=str(tmp_path)), "rollout_timeout_s": 3}
    grading = {"id": ECHO, "args": {"train": 2, "faults": {"1": "spinning_grader"}}, "scoring_timeout_s": 2}
    step = collect_step(tmp_path, sleeper, [{**hanging, "timeout_reward": -1}, {**grading, "timeout_reward": -2}])
    assert (step.metrics["timeouts"] - len(step.failures), rewards(step)) == (3, [-2, -2, -1, 0, 0, 1, 1, 1])
    everyone = [rollout for encoded in step.groups for rollout in encoded.group.rollouts]
    assert [(rollout.calls, rollout.truncated) for rollout in everyone if rollout.reward == -1] == [(1, True)]


@pytest.mark.parametrize(
    ("trouble", "counted", "evidence"),
    [
        ("exit", "failures", "exit code 3"),
        ("segfault", "failures", "in string_at"),
        ("block", "timeouts", "in block_the"),
    ],
)
def test_only_the_culprit_is_charged_with_a_worker_s_death(sleeper, tmp_path, trouble, counted, evidence):
    env = faulty("once", trouble=trouble, folder=str(tmp_path), together=8)
    step = collect_step(
        tmp_path, sleeper, [{**env, "scoring_timeout_s": 2 if trouble == "block" else 300}], max_retries=0
    )
    assert (counts(step), rewards(step)) == ({counted: 1, "replaced": 1, "worker_restarts": 1}, [1] * 8)
    [failure] = step.failures
    assert evidence in failure["cause"] + failure["traceback"]


def test_rollouts_run_again_for_free_when_their_worker_is_killed_even_as_it_restarts(sleeper, tmp_path):
    async def kill_twice(processes):
        def workers():
            return {process.pid for process in processes.alive()} - killed

        killed = set()
        for _ in range(2):
            await until(lambda: workers() and sleeper.state()["calls"] >= 8)
            os.kill(pid := workers().pop(), signal.SIGKILL)
            killed.add(pid)
        sleeper.state(sleep_s=0)

    sleeper.state(sleep_s=600)
    step = collect_step(tmp_path, sleeper, [{"id": ECHO}], kill_twice, max_retries=0)
    assert (counts(step), len(step.groups)) == ({"worker_restarts": 2}, 4)


def test_an_endless_grader_is_interrupted_or_if_it_is_native_code_takes_its_worker_along(sleeper, tmp_path):
    def grading(fault, timeout_s):
        args = {"train": 1, "faults": {"all": fault}, "once": str(tmp_path)}
        return {"id": ECHO, "name": fault, "args": args, "scoring_timeout_s": timeout_s}

    async def go_after_a_restart(processes):
        first = {process.pid for process in processes.alive()}
        await until(lambda: {process.pid for process in processes.alive()} - first)
        (tmp_path / "go").touch()

    # Were it not interrupted, the first would be given up on well before the second.
    envs = [grading("spinning_grader", 0.5), grading("endless_grader", 1.2), faulty("gated", folder=str(tmp_path))]
    figures = collect_step(tmp_path, sleeper, envs, go_after_a_restart, batch_size=6).metrics["env"]
    assert [(figures[env["name"]]["scoring_retries"], figures[env["name"]]["worker_restarts"]) for env in envs[:2]] == [
        (1, 0),
        (1, 1),
    ]


def test_quick_failures_among_slow_successes_are_not_in_a_row(sleeper, tmp_path):
    async def go_after_many_failures(_):
        await until(lambda: len(json_lines(tmp_path / "failures.jsonl")) >= 12)
        (tmp_path / "go").touch()

    envs, sizes = [faulty("gated", folder=str(tmp_path), broken_every=3)], {"batch_size": 32, "rollouts_per_example": 1}
    step = collect_step(tmp_path, sleeper, envs, go_after_many_failures, max_retries=0, **sizes)
    assert step.metrics["replaced"] >= 12
    assert rewards(step) == [1] * 32


def test_a_judge_that_fails_one_call_in_ten_is_asked_again_and_no_score_is_invented(sleeper, tmp_path):
    step = collect_step(tmp_path, sleeper, [faulty("flaky_judge")], batch_size=64, max_retries=8)
    assert (counts(step), step.metrics["scoring_retries"], rewards(step)) == ({}, 7, [1] * 64)
    assert sleeper.state()["calls"] == 64
    assert [row["notes"] for row in json_lines(tmp_path / "judges.jsonl")] == [["well done"]] * 64


def test_retries_have_a_budget_and_then_the_group_is_replaced(sleeper, tmp_path):
    env = {"id": ECHO, "args": {"train": 5, "faults": {"3": "judge_down"}}, "outage_timeout_s": 0}
    step = collect_step(tmp_path, sleeper, [env], batch_size=5, rollouts_per_example=1, max_retries=1)
    replaced = step.metrics["replaced"]
    assert replaced >= 1
    assert (step.metrics["failures"], step.metrics["scoring_retries"]) == (2 * replaced, 2 * replaced)
    assert sleeper.state()["calls"] == 5 + 2 * replaced
    assert 3 not in {encoded.group.example_id for encoded in step.groups}


@pytest.mark.parametrize("on_failure", ["stop", "set_aside"])
def test_an_environment_that_keeps_failing_stops_the_run_or_is_set_aside(sleeper, tmp_path, on_failure):
    envs = [
        {"id": ECHO, "name": "broken", "args": {"faults": {"all": "raise"}}, "on_failure": on_failure},
        {"id": ECHO},
    ]
    its_traceback = r'(?s)"broken".* \d+ groups.*echo.py.*KeyError: .the environment broke'
    if on_failure == "stop":
        with pytest.raises(RunError, match=its_traceback):
            collect_step(tmp_path, sleeper, envs)
    else:
        step = collect_step(tmp_path, sleeper, envs)
        assert len(step.of(ECHO)) == len(step.groups) == 4
        assert sum("is set aside" in warning and "the environment broke" in warning for warning in step.warnings) == 1


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("def load_environment():\n    raise SystemExit('no token')", ConfigError, r"no token.*mine.py:2"),
        ("def load_environment():\n    return 3", ConfigError, "returned a int"),
        ("import os\nos._exit(5)", RunError, naming("loading", "exit code 5")),
    ],
)
def test_an_environment_that_does_not_load_stops_the_start(sleeper, tmp_path, monkeypatch, source, error, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(error, match=message):
        collect_step(tmp_path, sleeper, [{"id": "mine"}])
