"""The real orchestrator beside the planner, on the same rollout durations with time scaled down.

The server and the trainer only sleep. The ratio is real time over planned time, so above 1 is the orchestrator's cost.
"""

import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inflight_rl.plan.simulation import simulate
from inflight_rl.plan.trace import summarize
from inflight_rl.plan.workloads import Workload, read_workloads
from scripts.benchmarks.orchestration.rig import REPEATS
from testkit import ROOT
from testkit.figure import Figure
from testkit.runs import Part, trained_groups, write_config
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer

WORKLOADS = ROOT / "configs" / "workloads.toml"
STEPS = 12
SCALE = 0.02
SHRINK = 4  # of batches and slots, so that the workloads can run side by side on two cores


def run() -> list[Figure]:
    workloads = {name: _shrunk(workload) for name, workload in read_workloads(WORKLOADS).items()}
    with ThreadPoolExecutor(len(workloads)) as threads:
        return list(threads.map(_figure, workloads, workloads.values()))


def _shrunk(workload: Workload) -> Workload:
    sizes = {"batch_size": workload.batch_size // SHRINK, "max_inflight_rollouts": workload.slots // SHRINK}
    return workload.model_copy(update={"steps": STEPS, **sizes})


def _figure(name: str, workload: Workload) -> Figure:
    runs = [_compare(name, workload, seed) for seed in range(REPEATS)]
    ratios = [each["seconds_per_step"] / each["planned_seconds_per_step"] for each in runs]
    details = {key: round(statistics.median(each[key] for each in runs), 2) for key in runs[0]}
    return Figure(f"planner/{name}: real over planned time", ratios, 1.1, at_most=True, details=details)


def _compare(name: str, workload: Workload, seed: int) -> dict[str, float]:
    scenario = workload.scenario(name, seed)
    planned = summarize(scenario, simulate(scenario))
    with tempfile.TemporaryDirectory() as scratch, sleeping_servers() as [server]:
        (model := Path(scratch, "model")).mkdir()
        (model / "config.json").write_text("{}")
        envs = []
        for env in scenario.envs:
            path = Path(scratch, f"{env.name}.json")
            path.write_text(json.dumps([[s * SCALE for s in cost.generation_s] for cost in env.costs]))
            args = {"path": str(path)}
            envs.append({"id": "testkit.envs.timed", "name": env.name, "weight": env.config.weight, "args": args})
        keys = {"batch_size", "rollouts_per_example", "max_inflight_rollouts", "max_staleness"}
        orchestrator = {**workload.model_dump(include=keys), "env": envs}
        config = write_config(
            scratch, model, max_steps=STEPS, seed=seed, orchestrator=orchestrator, inference={"urls": [server.url]}
        )
        with sleeping_trainer(config, workload.train_step_s * SCALE) as folder, Part("orchestrator", config) as part:
            part.finish(deadline_s=900)
        rollouts = [(step, r) for step, groups in trained_groups(folder).items() for g in groups for r in g.rollouts]
        elapsed_s = folder.metrics.merged()[-1]["time"] - min(rollout.started_at for _, rollout in rollouts)
    return {
        "seconds_per_step": elapsed_s / SCALE / STEPS,
        "planned_seconds_per_step": planned.seconds_per_step,
        "mean_staleness": statistics.fmean(step - 1 - rollout.start_version for step, rollout in rollouts),
        "planned_mean_staleness": planned.mean_staleness,
    }
