"""The lines that a run prints: one a step, one an evaluation, and the summary at the end."""

import os
import sys
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from contracts.config import Config
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row, Writer
from contracts.text import printable


def say(line: str) -> None:
    try:
        print(printable(line), flush=True)
    except BrokenPipeError:  # nobody reads on, which is no reason to stop training
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Progress:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        self._of = f"/{config.max_steps}" if config.max_steps else ""
        self._metrics = {env.label: env.eval_metric for env in config.orchestrator.env}
        self._offsets: dict[Writer, int] = {"trainer": 0, "orchestrator": 0}
        self._rows: dict[int, Row] = {}

    def show_step(self, step: int) -> None:
        for writer, offset in self._offsets.items():
            rows, self._offsets[writer] = self._folder.metrics.read(writer, offset)
            for each, row in rows.items():
                if each >= step:
                    self._rows.setdefault(each, {}).update(row)
        row = self._rows.pop(step, {})
        rewards = [self._reward_of(name, env) for name, env in row.get("env", {}).items() if "reward" in env]
        parts = [
            f"step {step}{self._of}",
            _shown(row, "reward", "reward {:.3f}") + (f" ({', '.join(rewards)})" if len(rewards) > 1 else ""),
            _shown(row, "loss", "loss {:+.4f}"),
            _shown(row, "grad_norm", "grad {:.2f}"),
            _shown(row, "staleness", "staleness {:.1f}"),
            _shown(row, "step_s", "{:.1f} s"),
            *(f"{key} {row[key]}" for key in ("failures", "timeouts", "skipped", "evictions") if row.get(key)),
        ]
        say("  ".join(part for part in parts if part))

    def _reward_of(self, name: str, env: Row) -> str:
        """A reward that is relative to its group has the same mean at every step, so its metric is shown instead."""
        if (metric := self._metrics.get(name)) in env["components"]:
            return f"{name} {metric} {env['components'][metric]:.2f}"
        return f"{name} {env['reward']:.2f}"

    def show_summary(self, step: int) -> None:
        evaluations = self._folder.metrics.read("eval")[0]
        say(f"\nFinished after {step} steps.")
        if len(evaluations) > 1:
            first, last = min(evaluations), max(evaluations)
            before, after = evaluations[first]["eval"], evaluations[last]["eval"]
            pairs = {name: (before[name], after[name]) for name in after if name in before}
            if len(pairs) > 1:
                pairs["(mean)"] = (fmean(pair[0] for pair in pairs.values()), fmean(pair[1] for pair in pairs.values()))
            width = max(map(len, [*pairs, "held-out reward"]))
            say(f"{'held-out reward':<{width}}  before   after")
            for name, (old, new) in pairs.items():
                say(f"{name:<{width}}  {old:6.3f}  {new:6.3f}")
        say(f"The model is in {self._folder.weights.folder(step)}")


def describe_evaluation(name: str, result: Mapping[str, Any]) -> str:
    if result["reward"] is None:
        return f"{name}: all {result['failures']} examples failed"
    error = "" if result["stderr"] is None else f" ± {result['stderr']:.3f}"
    k, passed = list(result["pass_at"].items())[-1]
    notes = [
        *([f"pass@{k} {passed:.3f}"] if k != "1" else []),
        *([f"{result['failures']} failed"] if result["failures"] else []),
        *([f"{result['training_rows']} of its examples are training rows"] if result["training_rows"] else []),
        *(["versions {} to {}".format(*result["versions"])] if len(set(result["versions"])) > 1 else []),
    ]
    return f"{name} {result['reward']:.3f}{error}" + (f" ({', '.join(notes)})" if notes else "")


def _shown(row: Row, key: str, template: str) -> str:
    return "" if row.get(key) is None else template.format(row[key])
