"""A scenario from a run folder.

What a run records was stretched by whatever ran beside it. So the simulation's model of that is run backwards over the
run's own timeline, which gives the time that each rollout and each step would have taken alone.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from contracts.config import Config
from contracts.config.curriculum import SHARE_LIMITS
from contracts.config.scheduling import LaneConfig, SchedulingConfig
from contracts.records import Group
from contracts.roles import episodes
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row
from inflight_common.errors import ConfigError
from inflight_rl.plan.scenario import Cores, GroupCost, Scenario, SimulatedEnv, SimulatedEvals, rollout_speed

Floats = NDArray[np.float64]

_NEWEST_STEPS = 200
_KNEES = [None, *(2.0**power for power in range(14, -1, -1))]  # candidates for `saturates_at`
# The batches hold only the groups that were trained, and a plan doesn't end with the data.
_LEFT_OUT = {"max_epochs", "dynamic_sampling", "max_replacements", "pools", "curriculum", *SHARE_LIMITS}


@dataclass(frozen=True)
class MeasuredRun:
    scenario: Scenario
    seconds_per_step: float  # of the run itself, any pauses included
    omits_discarded_work: bool


class _Timeline:
    """The run as a row of spans, within each of which nothing started or ended.

    Activities are arrays with a row of start, end and count for each.
    """

    def __init__(self, generating: Floats, training: Floats, copying: Floats, cores: Cores | None) -> None:
        self._edges = np.unique(np.concatenate([generating, training, copying])[:, :2])
        self._generating = self._count(generating)
        busy = zip(self._count(training) > 0, self._generating > 0, self._count(copying), strict=True)
        self._speeds = np.array([cores.speed(*each) if cores else 1 for each in busy])

    def work_s(self, activities: Floats, saturates_at: float | None = None) -> Floats:
        """What each activity would have taken alone. `saturates_at` is for those that generate."""
        by_load = np.array([rollout_speed(count, saturates_at) for count in range(self._generating.max() + 1)])
        done_s = np.concatenate([[0], (np.diff(self._edges) * self._speeds * by_load[self._generating]).cumsum()])
        starts_s, ends_s = (np.interp(activities[:, column], self._edges, done_s) for column in (0, 1))
        return np.asarray(ends_s - starts_s)

    def _count(self, activities: Floats) -> NDArray[np.int64]:
        changes = np.zeros(len(self._edges), dtype=np.int64)
        for column, sign in ((0, 1), (1, -1)):
            np.add.at(changes, np.searchsorted(self._edges, activities[:, column]), sign * activities[:, 2].astype(int))
        return changes.cumsum()[:-1]


def measure(folder: RunFolder, seed: int) -> MeasuredRun:
    config, all_rows = folder.saved_config(), [row for row in folder.metrics.merged() if row["phase"] == "rl"]
    rows = [row for row in all_rows if "train_s" in row and folder.batches.is_sealed(row["step"])][-_NEWEST_STEPS:]
    batches = [
        [replace(group, rollouts=episodes(group.rollouts)) for group in folder.batches.summaries(row["step"])]
        for row in rows
    ]
    groups = [group for batch in batches for group in batch]
    if len(rows) < 2 or not groups:
        raise ConfigError(f"{folder.path} holds {len(rows)} trained steps, and a plan needs 2. Let it train longer.")
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    generating = np.array([(each.started_at, each.started_at + each.generation_s, 1) for each in rollouts])
    began_s = float(generating[:, 0].min())
    training, exporting, writing, loading = _trainer_spans(rows)
    served_s = {0: began_s} | {row["step"]: span[1] for row, span in zip(rows, loading, strict=True)}
    evaluated = [row for row in all_rows if row.get("eval_env") and row["step"] in served_s]
    evaluating = _evaluation_spans(config, evaluated, served_s)
    cores = _cores(config, rows[-1])
    timeline = _Timeline(
        np.concatenate([generating, evaluating]),
        np.concatenate([training, exporting]),
        np.concatenate([writing, loading]),
        cores,
    )
    saturates_at = min(_KNEES, key=lambda knee: _scatter(groups, timeline.work_s(generating, knee)))
    envs = _environments(config, batches, timeline.work_s(generating, saturates_at), timeline.work_s(training))
    eval_work_s = timeline.work_s(evaluating, saturates_at) * evaluating[:, 2]
    keys = {key: getattr(config.orchestrator, key) for key in SchedulingConfig.model_fields.keys() - _LEFT_OUT}
    scenario = Scenario(
        folder.path.name,
        SchedulingConfig(**keys),
        envs,
        len(rows),
        seed,
        export_s=float(timeline.work_s(exporting).mean()),
        write_s=float(timeline.work_s(writing).mean()),
        reload_s=float(timeline.work_s(loading).mean()),
        saturates_at=saturates_at,
        cores=cores,
        evaluations=_evaluations(config, evaluated, eval_work_s, len(envs), len(rows)),
    )
    discarded = any(row.get(key) for row in rows for key in ("filtered", "failures", "evictions"))
    return MeasuredRun(scenario, float(writing[-1, 1] - began_s) / len(rows), discarded)


def _trainer_spans(rows: list[Row]) -> list[Floats]:
    """For each step, when it was trained, and when its weights were exported, written and loaded."""
    export_s = median(
        max(after["time"] - after["train_s"] - after.get("wait_for_batch_s", 0) - row["time"], 0)
        for row, after in pairwise(rows)
    )
    publish_s, reload_s = (
        median([row[key] for row in rows if row.get(key)] or [0]) for key in ("publish_s", "reload_s")
    )
    times = []
    for row, after in zip(rows, [*rows[1:], {}], strict=True):
        # A row is written before its weights are, so their time is in the next row.
        published = row["time"] + max(after.get("publish_s") or publish_s, export_s)
        times.append(
            (row["time"] - row["train_s"], row["time"], row["time"] + export_s, published, published + reload_s)
        )
    return [np.column_stack([start, end, np.ones(len(rows))]) for start, end in pairwise(np.array(times).T)]


def _cores(config: Config, row: Row) -> Cores | None:
    if not row.get("cpu_threads") or config.inference.urls:
        return None
    return Cores(row["cpu_cores"], row["cpu_threads"], config.inference.cpu_threads or max(row["cpu_cores"] // 2, 1))


def _scatter(groups: list[Group], work_s: Floats) -> float:
    """How far rollouts differ in work for a token. The right model of the servers explains the load's part in that."""
    rollouts = [(group.env, rollout.completion_tokens) for group in groups for rollout in group.rollouts]
    envs, tokens = (np.array(column) for column in zip(*rollouts, strict=True))
    logs = np.log((work_s + 1e-9) / np.maximum(tokens, 1))
    return round(sum(float(logs[envs == env].var() * (envs == env).mean()) for env in set(envs)), 6)


def _environments(
    config: Config, batches: list[list[Group]], generation_s: Floats, train_s: Floats
) -> list[SimulatedEnv]:
    costs = defaultdict[str, list[GroupCost]](list)
    work_s = iter(generation_s.tolist())
    for batch, step_s in zip(batches, train_s.tolist(), strict=True):
        for group in batch:
            own_s = [next(work_s) for _ in group.rollouts]
            other_s = [max(rollout.duration_s - rollout.generation_s, 0) for rollout in group.rollouts]
            costs[group.env].append(GroupCost(own_s, other_s, 0, step_s / len(batch), group.tokens))
    keys = LaneConfig.model_fields.keys() - _LEFT_OUT - {"weight"}  # the mix is that of the measured steps
    return [
        SimulatedEnv(env.label, LaneConfig(weight=len(own), **{key: getattr(env, key) for key in keys}), own)
        for env in config.orchestrator.env
        if (own := costs[env.label])
    ]


def _eval_groups(row: Row) -> int:
    return sum(figures["examples"] for figures in row["eval_env"].values())


def _evaluation_spans(config: Config, rows: list[Row], served_s: dict[int, float]) -> Floats:
    """An evaluation starts when its version is served, and keeps its slots full. The first ends as training begins."""
    size = config.orchestrator.eval.rollouts_per_example if config.orchestrator.eval else 1
    spans = []
    for row in rows:
        start_s = served_s[row["step"]] - (0 if row["step"] else row["eval_s"])
        spans.append((start_s, start_s + row["eval_s"], min(_eval_groups(row) * size, config.orchestrator.slots)))
    return np.array(spans).reshape(-1, 3)


def _evaluations(config: Config, rows: list[Row], work_s: Floats, envs: int, steps: int) -> SimulatedEvals | None:
    settings = config.orchestrator.eval
    if settings is None or not work_s.any():
        return None
    examples = max(round(fmean(map(_eval_groups, rows)) / envs), 1)
    return SimulatedEvals(
        interval=settings.interval or steps,
        num_examples=examples,
        rollouts_per_example=settings.rollouts_per_example,
        rollout_s=float(work_s.mean()) / (examples * envs * settings.rollouts_per_example),
        hold_version=settings.hold_version,
    )
