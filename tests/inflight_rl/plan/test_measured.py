"""A simulated run is written to a run folder. From that alone, the planner has to find the work behind it."""

import json
from dataclasses import replace

import pytest

from contracts.config import Config
from contracts.records import EncodedGroup, Group, Rollout
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_rl.commands.plan import main
from inflight_rl.plan.advice import Adviser
from inflight_rl.plan.measured import measure
from inflight_rl.plan.scenario import Cores
from inflight_rl.plan.simulation import Simulation
from inflight_rl.plan.workloads import Workload
from orchestrator.scheduling.core.events import SealStep
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.policies import scheduling_policy

pytestmark = pytest.mark.quick

KEYS = {"batch_size": 16, "rollouts_per_example": 4, "max_inflight_rollouts": 32, "max_staleness": 2}
EPOCH_S = 1.8e9


def claim(path):
    orchestrator = {**KEYS, "env": [{"id": "a"}, {"id": "b"}]}
    return RunFolder.claim(
        Config.model_validate({"output_dir": path, "model": {"name": "m"}, "orchestrator": orchestrator})
    )


def as_group(group):
    rollouts = [
        Rollout(
            reward=0,
            start_version=0,
            end_version=0,
            completion_tokens=round(group.cost.generation_s[index] * 100),
            started_at=EPOCH_S + start_s,
            duration_s=group.ended_s[index] - start_s,
            generation_s=group.ended_s[index] - start_s,
        )
        for index, start_s in enumerate(group.started_s)
    ]
    ticket = group.ticket
    summary = Group(group_id=ticket.group_id, env=ticket.env, example_id=0, lineage="", version=0, rollouts=rollouts)
    return EncodedGroup(summary, b"")


@pytest.fixture(scope="module")
def truth():
    envs = [{"name": name, "median_s": s, "sigma_rollout": 0.5} for name, s in (("a", 1), ("b", 3))]
    workload = Workload.model_validate({**KEYS, "steps": 60, "train_step_s": 4, "saturates_at": 8, "env": envs})
    return replace(workload.scenario("truth", 0), cores=Cores(2, 2, 1))


@pytest.fixture(scope="module")
def folder(truth, tmp_path_factory):
    lanes = [LaneSpec(env.name, len(env.costs), env.config) for env in truth.envs]
    scheduler, sealed_s = Scheduler(scheduling_policy(truth.config), lanes, seed=0, max_steps=truth.steps), []

    def handle(event, now_s):
        decisions = scheduler.handle(event, now_s)
        sealed_s.extend(now_s for each in decisions if isinstance(each, SealStep))
        return decisions

    trace, folder = Simulation(truth, handle).run(), claim(tmp_path_factory.mktemp("run"))
    for step, (ready_s, free_s, done_s) in enumerate(
        zip(sealed_s, [0, *trace.published_s], trace.published_s, strict=False), 1
    ):
        folder.batches.write_chunk(step, 0, [as_group(each) for each in trace.groups.values() if each.step == step])
        folder.batches.write_seal(Seal(step=step, chunks=1, groups=4))
        times = {"train_s": done_s - max(ready_s, free_s), "wait_for_batch_s": max(ready_s - free_s, 0)}
        folder.metrics.append("trainer", step, {**times, "time": EPOCH_S + done_s, "cpu_threads": 2, "cpu_cores": 2})
    return folder


def test_the_work_is_recovered_from_stretched_times(folder, truth):
    scenario = measure(folder, 0).scenario
    assert scenario.saturates_at == 8
    for found, real in zip(scenario.envs, truth.envs, strict=True):
        work_s = [sorted(s for cost in env.costs for s in cost.generation_s) for env in (found, real)]
        assert work_s[0] == pytest.approx(work_s[1], abs=1e-3)
        assert [cost.train_s for cost in found.costs] == pytest.approx([1] * 120, abs=1e-3)


@pytest.mark.parametrize("staleness", [0, 1, 5])
def test_a_run_predicts_another_staleness(folder, truth, staleness, capsys):
    main([str(folder.path), "--json", "--max_staleness", str(staleness)])
    row, real = json.loads(capsys.readouterr().out), Adviser(truth)
    assert row["measured_seconds_per_step"] == pytest.approx(real.predict().seconds_per_step, rel=1e-4)
    assert row["seconds_per_step"] == pytest.approx(real.predict(max_staleness=staleness).seconds_per_step, rel=0.05)


def test_a_folder_without_steps_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="not a run folder"):
        main([str(tmp_path)])
    with pytest.raises(ConfigError, match="holds 0 trained steps"):
        main([str(claim(tmp_path).path)])
