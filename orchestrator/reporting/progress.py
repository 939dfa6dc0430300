"""The lines that a run prints: one a step, one an evaluation, and the summary at the end."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from contracts.config import Config
from contracts.config.env import EnvConfig
from contracts.secrets import redact
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row, Writer
from contracts.store.retention import best_versions
from contracts.text import printable

_FINISHED = "Finished after "
_STEP_LINE = re.compile(r"step \d+(/\d+)?(  |$)")


def say(line: str) -> None:
    try:
        print(printable(redact(line)), flush=True)
    except OSError:  # nobody reads on, which is no reason to stop training
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Progress:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._config = folder, config
        self._offsets: dict[Writer, int] = {}
        self._rows: dict[int, Row] = {}
        for writer in ("trainer", "orchestrator"):  # a resume reads no history
            self._offsets[writer] = folder.metrics.end(writer)
            if row := folder.metrics.last(writer):
                self._rows.setdefault(row["step"], {}).update(row)

    def show_step(self, step: int) -> None:
        for writer, offset in self._offsets.items():
            rows, self._offsets[writer] = self._folder.metrics.read(writer, offset)
            for each, row in rows.items():
                self._rows.setdefault(each, {}).update(row)
        say(step_line(self._config, self._rows.get(step, {"step": step})))
        self._rows = {each: row for each, row in self._rows.items() if each > step}

    def show_summary(self, step: int) -> None:
        evaluations = self._folder.metrics.read("eval")[0]
        say(f"\n{_FINISHED}{step} steps.")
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
        rewards = {version: row["eval"] for version, row in evaluations.items()}
        for best in best_versions(self._config.keep.best_weights, rewards)[:1]:
            if best != step and self._folder.weights.folder(best).exists():
                say(f"The best evaluated weights are in {self._folder.weights.folder(best)}")
        say(f"For curves and transcripts: rl report {shlex.quote(str(self._folder.path))}")
        say(f"The model is in {self._folder.weights.folder(step)}")


def step_line(config: Config, row: Row) -> str:
    rewards = [
        "{} {:.2f}".format(*shown_reward(env, figures))
        for env in config.orchestrator.env
        if "reward" in (figures := row.get("env", {}).get(env.label, {}))
    ]
    parts = [
        f"step {row['step']}" + (f"/{config.max_steps}" if config.max_steps else ""),
        _shown(row, "reward", "reward {:.3f}") + (f" ({', '.join(rewards)})" if len(rewards) > 1 else ""),
        _shown(row, "loss", "loss {:+.4f}"),
        _shown(row, "grad_norm", "grad {:.2f}"),
        _shown(row, "staleness", "staleness {:.1f}"),
        _shown(row, "step_s", "{:.1f} s"),
        *(f"{key} {row[key]}" for key in ("failures", "timeouts", "skipped", "evictions") if row.get(key)),
    ]
    return "  ".join(part for part in parts if part).replace("\n", " ")


def is_step_line(line: str) -> bool:
    return _STEP_LINE.match(line) is not None


def starts_summary(line: str) -> bool:
    return line.startswith(_FINISHED)


def shown_reward(env: EnvConfig, figures: Row) -> tuple[str, float]:
    """A reward that is relative to its group has the same mean at every step, so its metric is shown instead."""
    if env.eval_metric in figures["components"]:
        return f"{env.label} {env.eval_metric}", figures["components"][env.eval_metric]
    return env.label, figures["reward"]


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
