"""The lines that a run prints: one a step, one an evaluation, and the summary at the end."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from contracts.config import Config
from contracts.store.edits import Edit, edits
from contracts.store.evaluations import eval_points, ranked_rewards
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row
from contracts.store.retention import best_versions
from inflight_common.runtime.process import supervision
from inflight_common.secrets import redact
from inflight_common.text import counted, percent, printable
from orchestrator.scheduling.reporting.batch import DROPPED, left_out_of_batches, shown_reward
from orchestrator.scheduling.reporting.health.monitor import HealthMonitor

_EVALUATION_COUNTS = {"failures": "failed", "timeouts": "timed out"}


def say(line: str, without_secrets: Callable[[str], str] = redact) -> None:
    try:
        print(printable(without_secrets(line)), flush=True)
    except OSError:  # nobody reads on, which is no reason to stop training
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class ProgressPrinter:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._config = folder, config
        self.monitor = HealthMonitor(folder, config)

    def show_step(self, step: int) -> None:
        self.show_rows([self.monitor.row(step)])
        self.monitor.log_changes()

    def show_rows(self, rows: Sequence[Row]) -> None:
        supervisor = self._folder.processes.last("supervisor") if supervision()[0] else None
        if not (supervisor and supervisor.doing.figures.get("draws_steps")):
            for row in rows:
                say(step_line(self._config, row))

    def show_summary(self, step: int) -> None:
        evaluations = self._folder.metrics.read("eval")[0]
        say(f"\nFinished after {counted(step, 'step')}.")
        if self._config.sft:
            _show_supervised(
                [row for row in self._folder.metrics.merged() if row.get("phase") == "sft" and "loss" in row]
            )
            evaluations.pop(0, None)  # what RL has added is wanted, apart from the warm-up
        if len(evaluations) > 1:
            _show_held_out(evaluations[min(evaluations)], evaluations[max(evaluations)], edits(self._folder))
        self.show_problems()
        rewards = {version: ranked_rewards(row) for version, row in evaluations.items()}
        for best in best_versions(self._config.keep.best_weights, rewards)[:1]:
            if best != step and self._folder.weights.folder(best).exists():
                say(f"The best evaluated weights are {self._folder.weights.whereabouts(best)}")
        say(f"For curves and transcripts: rl report {shlex.quote(str(self._folder.path))}")
        say(f"The model is {self._folder.weights.whereabouts(step)}")

    def show_problems(self) -> None:
        """Those that the run ends with."""
        for problem in self.monitor.at_end():
            say(f"{'Note' if problem.benign else 'Warning'}: {problem.text}")


def _show_supervised(rows: Sequence[Row]) -> None:
    losses = [row[key] for row in rows for key in ("held_out_loss_before", "held_out_loss") if row.get(key) is not None]
    if len(losses) > 1:
        steps = counted(len(rows), "supervised step")
        say(f"In {steps}, the held-out loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    if skipped := max((row["skipped_rows"] for row in rows), default=0):
        say(f"Warning: {counted(skipped, 'row')} of the demonstrations could not be used. trainer.log names them.")


def _show_held_out(before: Row, after: Row, edited: list[Edit]) -> None:
    """An evaluation in which every example failed has no mean."""
    first, last = eval_points(before), eval_points(after)
    means = {name: [first[name].reward, last[name].reward] for name in last if name in first}
    if len(means) > 1:
        means["(mean)"] = [None if None in column else fmean(column) for column in zip(*means.values(), strict=True)]
    width = max(map(len, [*means, "held-out reward"]))
    say(f"{'held-out reward':<{width}}  before   after")
    for name, pair in means.items():
        shares = [points[name].left_out for points in (first, last) if name in points]
        note = "  leaving out {} and {} of the rollouts".format(*map(percent, shares)) if any(shares) else ""
        if edit := edit_between(edited, name, before["step"], after["step"]):
            note += f"  across an edit at step {edit.step}"
        say(f"{name:<{width}}" + "".join("       -" if mean is None else f"  {mean:6.3f}" for mean in pair) + note)


def edit_between(edited: Sequence[Edit], env: str, first: int, last: int) -> Edit | None:
    """The latest that may make an environment's evaluations of these two steps measure different things."""
    own = (edit for edit in reversed(edited) if edit.env == env and edit.kind != "examples")
    return next((edit for edit in own if first < edit.step <= last + 1), None)


def step_line(config: Config, row: Row) -> str:
    rewards = [
        "{} {:.2f}".format(*shown_reward(env, figures))
        for env in config.orchestrator.env
        if "reward" in (figures := row.get("env", {}).get(env.label, {}))
    ]
    parts = [
        f"step {row['step']}" + (f"/{config.max_steps}" if config.max_steps else ""),
        "sft" * (row.get("phase") == "sft"),
        _shown(row, "reward", "reward {:.3f}") + (f" ({', '.join(rewards)})" if len(rewards) > 1 else ""),
        f"without {percent(left_out)} of groups" if (left_out := left_out_of_batches(row)) else "",
        _shown(row, "loss", "loss {:+.4f}"),
        _shown(row, "held_out_loss", "held-out loss {:.4f}"),
        _shown(row, "grad_norm", "grad {:.2f}"),
        _shown(row, "staleness", "staleness {:.1f}"),
        _shown(row, "step_s", "{:.1f} s"),
        *(f"{key} {row[key]}" for key in ("failures", "timeouts", "skipped_rows", *DROPPED) if row.get(key)),
    ]
    return "  ".join(part for part in parts if part).replace("\n", " ")


def describe_evaluation(name: str, result: Mapping[str, Any]) -> str:
    if result["reward"] is None:
        timeouts = f" ({result['timeouts']} timed out)" if result.get("timeouts") else ""
        return f"{name}: all {result['failures']} examples failed{timeouts}"
    error = "" if result["stderr"] is None else f" ± {result['stderr']:.3f}"
    k, passed = list(result["pass_at"].items())[-1]
    left_out = result["left_out_share"]
    notes = [
        *([f"pass@{k} {passed:.3f}"] if k != "1" else []),
        *([f"{percent(left_out)} left out"] if left_out else []),
        *(f"{result[key]} {what}" for key, what in _EVALUATION_COUNTS.items() if result.get(key)),
        *([f"{result['reward_floor']:.3f} if those count as wrong"] if left_out else []),
        *([f"{result['reruns']} run again"] if result.get("reruns") else []),
        *([f"{result['training_rows']} of its examples are training rows"] if result["training_rows"] else []),
        *(["versions {} to {}".format(*result["versions"])] if len(set(result["versions"])) > 1 else []),
    ]
    return f"{name} {result['reward']:.3f}{error}" + (f" ({', '.join(notes)})" if notes else "")


def _shown(row: Row, key: str, template: str) -> str:
    return "" if row.get(key) is None else template.format(row[key])
