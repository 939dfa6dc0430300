"""Reserving places against dropping stale groups, at equal time, where hard maps and one of two games are slow."""

import operator
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from contracts.store.folder import RunFolder
from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait
from scripts.benchmarks.launching import environment
from scripts.studies import cut_game, running
from scripts.studies.running import Settings
from testkit.processes import ending_with_us
from testkit.runs import merged
from testkit.studies import Figures, Interval, Results, Table

SEEDS = range(1, 6)
SECONDS = 90  # from the first rollout
_ORCHESTRATORS = {"reserve": "orchestrator", "drop": "scripts.studies.dropping_orchestrator"}
ARMS = {f"{design}, {bound}": (design, bound) for bound in (4, 16) for design in _ORCHESTRATORS}
_GAMES = {"fast": {"move_s": 0.01}, "slow": {"move_s": 0.04, "mirrored": True}}
_HELD_OUT = {
    f"{game}-{level}": {"mirrored": game == "slow", "held_out_hard": level == "hard"}
    for game in _GAMES
    for level in ("easy", "hard")
}


def _envs(args: dict[str, Settings]) -> list[Settings]:
    return [{"id": "testkit.envs.slow_lake", "name": name, "args": each} for name, each in args.items()]


def _settings(bound: int) -> Settings:
    return cut_game.settings(
        {
            "max_steps": 10_000,  # the clock ends it
            "sft": {"function": "testkit.envs.slow_lake:demonstrations"},
            "orchestrator": {"max_staleness": bound, "env": _envs(_GAMES), "eval": None},
            "trainer": {"schedule": "constant", "lr": 7e-4},  # since the arms take different numbers of steps
            "checkpoint": {"interval": 10_000},
            "keep": {"weights": "all"},
        }
    )


def run(results: Results) -> None:
    for seed in SEEDS:
        for arm, (design, bound) in ARMS.items():
            settings = _settings(bound)
            results.once(arm, seed, [settings, SECONDS], partial(_measure, settings, design, seed))


def _measure(settings: Settings, design: str, seed: int) -> Figures:
    settings = cut_game.after_warm_up(settings, seed)
    with running.new_run(settings, seed) as config:
        folder = RunFolder(config.with_name("run"))
        steps = _train(config, folder, _ORCHESTRATORS[design])
        groups = [group for step in range(1, steps + 1) for group in folder.batches.summaries(step)]
        evaluation = {"env": _envs(_HELD_OUT), "rollouts_per_example": 4}
        trained = {"model": {"name": str(folder.weights.folder(steps))}, "orchestrator": {"eval": evaluation}}
        with running.new_run(merged(settings, trained), seed) as evaluated:
            rewards = running.evaluate(evaluated)
    return {
        "steps": steps,
        "slow_share": round(statistics.fmean(group.env == "slow" for group in groups), 3),
        "hard_share": round(statistics.fmean(group.answer == "True" for group in groups), 3),
        "rewards": rewards,
    }


def _train(config: Path, folder: RunFolder, orchestrator: str) -> int:
    """The last step that was published in time. The parts start by hand, since one of them is swapped."""
    output, parts = config.with_name("output"), []

    def wait_for(reached: Callable[[], bool]) -> None:
        def done() -> bool:
            if any(part.poll() is not None for part in parts):
                sys.exit(f"a part ended early:\n{output.read_text()}")
            return reached()

        Wait("the run to get that far", 600, f"See {output}.").block_until(done, poll_s=0.05)

    with output.open("wb") as file, ExitStack() as stack:
        for module in (orchestrator, "trainer", "inference"):
            words = python_command(module, str(config))
            parts.append(
                subprocess.Popen(words, env=environment(), stdout=file, stderr=file, preexec_fn=ending_with_us())
            )
            stack.enter_context(parts[-1])
            stack.callback(parts[-1].kill)
        wait_for(lambda: folder.batches.is_sealed(1))
        started = min(rollout.started_at for group in folder.batches.summaries(1) for rollout in group.rollouts)
        wait_for(lambda: time.time() >= started + SECONDS)
        return folder.weights.newest()


def table(results: Results) -> Table:
    lines: Table = [["design, bound", "steps", "slow groups", "hard groups", *_HELD_OUT, "mean"]]
    for arm in ARMS:
        if rows := results.of(arm):
            steps, slow, hard = (
                statistics.fmean(row[key] for row in rows) for key in ("steps", "slow_share", "hard_share")
            )
            rewards = (f"{Interval.of(column):.2f}" for column in zip(*map(_rewards, rows), strict=True))
            lines.append([arm, round(steps), f"{slow:.0%}", f"{hard:.0%}", *rewards])
    for bound in sorted({bound for _, bound in ARMS.values()}):
        if pairs := list(zip(results.of(f"reserve, {bound}"), results.of(f"drop, {bound}"), strict=False)):
            gaps = zip(*(map(operator.sub, _rewards(ours), _rewards(theirs)) for ours, theirs in pairs), strict=True)
            lines.append([f"reserve less drop, {bound}", "", "", "", *(f"{Interval.of(each):+.2f}" for each in gaps)])
    return lines


def _rewards(row: Figures) -> list[float]:
    each = [row["rewards"][env] for env in _HELD_OUT]
    return [*each, statistics.fmean(each)]
