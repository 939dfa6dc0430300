"""The real orchestrator beside the planner, on the same rollout durations with time scaled down.

The server and the trainer only sleep. The ratio is real time over planned time, so above 1 is the orchestrator's cost.
"""

import json
import tempfile
from pathlib import Path

from inflight_rl.plan.simulation import simulate
from inflight_rl.plan.trace import sum_up
from inflight_rl.plan.workloads import Workload, read_workloads
from scripts.benchmarks.figure import Figure
from tests.support.runs import Part, trained_groups, write_config
from tests.support.sleeping_server import sleeping_servers
from tests.support.sleeping_trainer import sleeping_trainer

WORKLOADS = Path(__file__).parents[2] / "configs" / "workloads.toml"
STEPS = 30
SCALE = 0.05


def run() -> list[Figure]:
    workloads = read_workloads(WORKLOADS)
    return [_compare(name, workload.model_copy(update={"steps": STEPS})) for name, workload in workloads.items()]


def _compare(name: str, workload: Workload) -> Figure:
    scenario = workload.scenario(name, seed=0)
    planned = sum_up(scenario, simulate(scenario))
    with tempfile.TemporaryDirectory() as scratch, sleeping_servers() as [server]:
        (model := Path(scratch, "model")).mkdir()
        (model / "config.json").write_text("{}")
        envs = []
        for env in scenario.envs:
            path = Path(scratch, f"{env.name}.json")
            path.write_text(json.dumps([[s * SCALE for s in sample.generation_s] for sample in env.samples]))
            args = {"path": str(path)}
            envs.append({"id": "tests.support.envs.timed", "name": env.name, "weight": env.config.weight, "args": args})
        keys = {"batch_size", "rollouts_per_example", "max_inflight_rollouts", "max_staleness"}
        orchestrator = {**workload.model_dump(include=keys), "env": envs}
        config = write_config(
            scratch, model, max_steps=STEPS, orchestrator=orchestrator, inference={"urls": [server.url]}
        )
        with sleeping_trainer(config, workload.train_step_s * SCALE) as folder, Part("orchestrator", config) as part:
            part.finish(deadline_s=900)
        rollouts = [(step, r) for step, groups in trained_groups(folder).items() for g in groups for r in g.rollouts]
        elapsed_s = folder.metrics.merged()[-1]["time"] - min(rollout.started_at for _, rollout in rollouts)
    real_s = elapsed_s / SCALE / STEPS
    details = {
        "seconds_per_step": round(real_s, 1),
        "planned_seconds_per_step": round(planned.seconds_per_step, 1),
        "mean_staleness": round(sum(step - 1 - r.start_version for step, r in rollouts) / len(rollouts), 2),
        "planned_mean_staleness": round(planned.mean_staleness, 2),
    }
    return Figure(f"planner/{name}", [real_s / planned.seconds_per_step], 1.1, at_most=True, details=details)
