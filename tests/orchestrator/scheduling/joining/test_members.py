"""A real orchestrator and real members. The servers and the trainer only sleep, so that faults can be timed."""

import json
import shutil
from collections import Counter

import httpx
import msgspec
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from contracts.joining.messages import RELEASE_HEADER, Fetch, release
from orchestrator.protocol.messages import Failed
from orchestrator.scheduling.joining.faulty import FailureRun
from orchestrator.scheduling.servers.fleet import Fleet
from testkit import ROOT
from testkit.joining import Wire
from testkit.open_run import open_run, state_of
from testkit.runs import trained_groups

QUICK_LOSS = {"link_timeout_s": 3}


def assert_exact(run, bound):
    """Every example once, in whole batches, within the bound, and no rollout charged with a failure."""
    steps = trained_groups(run.folder)
    assert {len(groups) for groups in steps.values()} == {4}
    assert set(Counter(group.example_id for groups in steps.values() for group in groups).values()) == {1}
    ages = [step - 1 - each.start_version for step in steps for group in steps[step] for each in group.rollouts]
    assert max(ages) <= bound
    assert not any(row.get("failures") or row.get("replaced") for row in run.folder.metrics.merged())


def test_a_drained_server_finishes_its_calls_and_takes_no_more(tmp_path):
    with open_run(tmp_path, call_s=4) as run:
        server = run.join("sleeper")
        run.orchestrator.until(lambda: state_of(server).get("calls") == 32)  # two steps' worth
        server.process.terminate()
        server.finish(130)
        run.until_said("has left")
        run.orchestrator.until(lambda: run.folder.weights.newest() == 2, deadline_s=60)
        assert run.folder.batches.steps() == [1, 2]


def test_a_killed_server_costs_only_its_calls_and_leaves_nothing(tmp_path):
    with open_run(tmp_path, call_s=0.3) as run:
        stays, killed = run.join("sleeper"), run.join("sleeper")
        run.orchestrator.until(lambda: all(state_of(each).get("calls") for each in (stays, killed)))
        killed.process.kill()
        run.until_said(f":{killed.port}/v1 is lost")
        run.go_on(3)
        assert_exact(run, bound=1)
        run.orchestrator.until(lambda: not (state_of(killed) or any(killed.temporary.iterdir())))


def test_a_server_behind_a_slow_link_holds_no_step_back(tmp_path):
    with open_run(tmp_path, weight_bytes=200_000, orchestrator={"max_staleness": 0}) as run, Wire(run.port) as wire:
        run.join("sleeper")
        run.until_said("has joined")
        slow = run.join("sleeper", url=wire.url)
        run.orchestrator.until(lambda: state_of(slow).get("calls"))
        wire.bytes_per_s = 20_000
        run.go_on(2)
        loads = len(state_of(slow)["loaded"])
        run.go_on(30)
        assert len(state_of(slow)["loaded"]) - loads < 10  # had the run waited, it would have loaded all 30
        wire.bytes_per_s, calls = float("inf"), state_of(slow)["calls"]
        run.orchestrator.until(lambda: state_of(slow)["calls"] > calls)
        assert_exact(run, bound=0)


def test_a_server_that_is_always_behind_still_works_within_the_bound(tmp_path):
    settings = {"max_staleness": 30, "max_inflight_rollouts": 16}
    with open_run(tmp_path, 0.1, weight_bytes=100_000, orchestrator=settings) as run, Wire(run.port, 100_000) as wire:
        run.join("sleeper")
        run.until_said("has joined")
        slow = run.join("sleeper", url=wire.url)
        run.until_said("so the others go on without it")
        calls = state_of(slow)["calls"]
        run.go_on(20)
        assert state_of(slow)["calls"] > calls + 32
        assert_exact(run, bound=30)


def test_groups_outlive_their_hosts_and_members_outlive_the_orchestrator(tmp_path):
    env = {"id": "testkit.envs.timed", "args": {"path": str(tmp_path / "durations.json")}, "joined_only": True}
    with open_run(tmp_path, 0.2, orchestrator={"env": [env]}, cluster=QUICK_LOSS) as run, Wire(run.port) as wire:
        server = run.join("sleeper", url=wire.url)
        run.until_said("Its groups wait for `rl worker --join`")
        assert not run.folder.batches.steps()
        cut_off, killed, drained = run.join("worker", url=wire.url), run.join("worker"), run.join("worker")
        run.until_said("has joined, for", 3)
        run.go_on(2)
        drained.process.terminate()
        drained.finish(130)
        run.until_said("has left, since its groups are scored")
        assert not any(row.get("worker_restarts") for row in run.folder.metrics.merged())
        killed.process.kill()
        run.go_on(3)
        wire.cut(5)
        run.until_said("is lost: nothing came for 3 s", 2)
        run.go_on(3)
        run.orchestrator.process.kill()
        run.orchestrator.process.wait()
        run.start("--max_steps", str(run.folder.batches.newest() + 6))
        run.orchestrator.finish()
        assert all("the run has finished" in member.finish() for member in (server, cut_off))
        assert_exact(run, bound=1)
        assert not any(path for member in (server, cut_off, drained) for path in member.temporary.iterdir())


def test_a_worker_whose_code_or_data_differs_is_refused_and_a_failure_is_logged_as_any_other(tmp_path, monkeypatch):
    hosts = {name: tmp_path / name for name in ("own", "same", "code", "data")}
    for name, folder in hosts.items():
        folder.mkdir()
        shutil.copy(ROOT / "testkit" / "envs" / "timed.py", folder / "mine.py")
        (folder / "rows.txt").write_text("\n".join(f"row {n}{'!' * (name == 'data' and n == 77)}" for n in range(999)))
        with (folder / "mine.py").open("a") as file:
            file.write(f"\nLIMIT = {int(name == 'code')}\n{_OWN_ENVIRONMENT}")
    monkeypatch.chdir(hosts["own"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    env = {"id": "mine", "args": {"path": str(tmp_path / "durations.json")}, "joined_only": True}
    with open_run(tmp_path, orchestrator={"env": [env]}) as run:
        run.join("sleeper")
        workers = {name: run.join("worker", cwd=hosts[name]) for name in ("code", "data")}
        assert 'the modules (mine) of "mine"' in workers["code"].finish(2)
        assert 'the examples of "mine"' in workers["data"].finish(2)
        assert not run.folder.batches.steps()
        assert 'no environment "other"' in run.join("worker", "--env", "other").finish(2)
        run.join("worker", cwd=hosts["same"])
        archive = run.folder.logs / "failures.jsonl"
        run.orchestrator.until(lambda: archive.exists() and archive.read_text().count("\n") == 2)
        causes = sorted(json.loads(line)["cause"] for line in archive.read_text().splitlines())
        assert causes == ["KeyError: 'broken'", "it ended with exit code 3"]
        run.go_on(2)
        run.orchestrator.until(
            lambda: any("about to crash" in log.read_text() for log in run.folder.logs.glob("joined-*"))
        )


def test_a_host_on_which_the_environment_keeps_failing_is_refused_and_the_run_goes_on(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(_NEEDS_A_SANDBOX)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    env = {"id": "mine", "args": {"path": str(tmp_path / "durations.json")}}
    with open_run(tmp_path, orchestrator={"env": [env]}) as run:
        run.join("sleeper")
        run.go_on(1)
        monkeypatch.setenv("NO_SANDBOX", "1")
        assert "keeps failing there, and works elsewhere" in run.join("worker", cwd=tmp_path).finish(2)
        run.go_on(5)


_NEEDS_A_SANDBOX = """
import os

from testkit.envs.timed import Timed


class load_environment(Timed):
    async def rollout(self, example, policy):
        assert "NO_SANDBOX" not in os.environ
        return await super().rollout(example, policy)
"""
_OWN_ENVIRONMENT = """
import os


class load_environment(Timed):
    def examples(self, held_out):
        return [{"example_id": at, "prompt": row} for at, row in enumerate(Path("rows.txt").read_text().splitlines())]

    async def rollout(self, example, policy):
        if not Path("raised").exists():
            Path("raised").touch()
            raise KeyError("broken")
        if policy.step > 2 and not Path("crashed").exists():
            Path("crashed").touch()
            print("about to crash")
            os._exit(3)
        return await super().rollout(example, policy)
"""


def test_the_port_needs_the_key_for_everything_and_bounds_what_it_reads(tmp_path):
    with open_run(tmp_path, weight_bytes=10) as run:
        run.join("sleeper")
        run.go_on(1)
        for path in ("/", "/files", "/server", "/worker", "/health"):
            assert httpx.get(run.url + path, trust_env=False).status_code == 401
        assert "not the run's key" in run.join("worker", key="another-key").finish(2)
        headers = {"Authorization": f"Bearer {run.key}"}
        assert httpx.get(f"{run.url}/worker", headers=headers, trust_env=False).status_code == 409

        def connected(path):
            uri = f"ws://127.0.0.1:{run.port}{path}"
            return connect(uri, additional_headers=headers | {RELEASE_HEADER: release()}, proxy=None)

        with connected("/files") as files:
            for request in (
                Fetch(run.folder.weights.newest(), "../../key"),
                Fetch("model", str(run.folder.path / "key")),
            ):
                files.send(msgspec.msgpack.encode(request))
                assert "no such file" in files.recv(60)
        for sent in (b"\xff\xff\xff\xff", b"\x01\0\0\0\xc1", b"\0" * 2**19):
            with connected("/worker") as link, pytest.raises(ConnectionClosed):  # noqa: PT012
                link.send(sent)
                while True:
                    link.recv(60)
        run.until_said("is over the limit")
        run.go_on(2)
        assert "Traceback" not in run.orchestrator.output


@pytest.mark.quick
def test_new_groups_wait_for_no_lagging_or_draining_server():
    fleet = Fleet(["own"], 5, lambda routes: None)
    own, joined = fleet.servers["own"], fleet.add("joined")
    own.version, joined.version = 5, 3
    assert (fleet.served(), fleet.ahead_of(joined)) == (5, [own])
    joined.lagging = False
    assert fleet.served() == 3
    joined.draining = True
    assert (fleet.served(), joined.route) == (5, None)
    own.version, joined.draining, joined.lagging = None, False, True
    assert fleet.served() == 3
    fleet.remove(joined)
    assert (fleet.served(), fleet.choose("joined", 8, 0, None)) == (None, None)


@pytest.mark.quick
def test_an_outage_of_all_hosts_is_blamed_on_none():
    def verdicts(scored):
        run = FailureRun(0)
        failures = [Failed(group_id=at % 4, indices=[0], kind="error", summary="") for at in range(40)]
        return {run.blames_host(failure, scored(at), open_groups=4) for at, failure in enumerate(failures)}

    assert verdicts(lambda at: min(at, 2)) == {False}
    assert True in verdicts(lambda at: at // 5)
