"""All that the page shows of one run. What can't be read becomes a note, and the rest is still shown."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from contracts.config import Config
from contracts.store.edits import Edit, edits
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row
from inflight_common.errors import DamagedFileError, RunError
from inflight_common.secrets import redact
from inflight_common.text import counted
from inflight_rl.data.messages import as_text
from inflight_rl.report.curves import MAX_POINTS, Curve, EnvCurves, env_curves, run_curves
from inflight_rl.report.findings import find
from inflight_rl.report.phrases import spreading_phrase
from inflight_rl.report.sample import GroupSample
from inflight_rl.report.timeline import stretches
from orchestrator.scheduling.reporting.batch import left_out_of_batches
from orchestrator.scheduling.reporting.health import Health, Problem
from orchestrator.scheduling.reporting.progress import edit_between

_MAX_COMPONENTS = 24  # drawn for one environment
_LEARNING = {
    "seed",
    "max_steps",
    "model",
    "sft",
    "orchestrator",
    "trainer",
}  # the other settings only say where it runs

T = TypeVar("T")


def describe_run(folder: RunFolder, name: str, steps: range | None, share: float) -> dict[str, Any]:
    notes: list[str] = []

    def attempt(read: Callable[[], T], errors: type[RunError], what: str) -> T | None:
        try:
            return read()
        except (errors, OSError) as error:
            notes.append(f"{what} can't be read: {error}")
            return None

    config = attempt(folder.saved_config, RunError, "The config")
    rows = attempt(folder.metrics.merged, DamagedFileError, "The metrics") or []
    sample = GroupSample(folder.batches, steps, share)
    overall, envs = run_curves(rows), env_curves(rows)
    configured = {env.label: env.eval_metric for env in config.orchestrator.env} if config else {}
    envs = {env: envs.get(env, EnvCurves()) for env in [*configured, *envs, *sample.envs()]}
    edited = attempt(lambda: edits(folder), RunError, "The list of edits") or []
    findings = [each for env, own in envs.items() for each in find(env, own, sample, configured.get(env), edited)]
    timeline = stretches(sample, {row["step"]: row for row in rows})
    trained = [row["step"] for row in rows if "reward" in row or "loss" in row]
    notes += _notes(sample, trained, envs)
    if skipped := max((row.get("skipped_rows", 0) for row in rows), default=0):
        notes.append(f"{counted(skipped, 'row')} of the demonstrations could not be used. logs/trainer.log names them.")
    rewinds = (attempt(folder.lineages.all, DamagedFileError, "The list of rewinds") or [])[1:]
    running = attempt(folder.processes.alive, RunError, "The list of processes")
    health = config and Health(config, edited)
    problems = health and attempt(lambda: _problems(folder, health, rows, bool(running)), RunError, "The run's health")
    return {
        "name": name,
        "model": config and _model_name(config.model.name),
        "step": max(trained, default=0),
        "max_steps": config and config.max_steps,
        "sft_steps": config.sft_steps if config else 0,
        "running": bool(running),
        "rewinds": [each.step for each in rewinds],
        "edits": [{"step": each.step, "env": each.env, "text": redact(each.text)} for each in edited],
        "problems": problems,  # None if they could not be checked
        "rollouts": sum(row.get("rollouts", 0) for row in rows),
        "seconds": sum(row.get("step_s") or 0 for row in rows),
        "notes": [redact(note).replace(str(folder.path), name) for note in notes],
        "settings": list(_settings(config)) if config and share < 1 else [],  # only a comparison shows them
        "seed": config and config.seed,
        "unseeded": config and _unseeded(config),
        "metrics": _drawn(overall),
        "envs": [_describe_env(env, curves, sample, configured.get(env), rows, edited) for env, curves in envs.items()],
        "findings": findings,
        "timeline": timeline,
        "groups": sample.for_page({group_id for finding in findings for group_id in finding.group_ids}),
        "total_groups": sample.total,
        "total_is_exact": sample.total_is_exact,
    }


def _problems(folder: RunFolder, health: Health, rows: Sequence[Row], running: bool) -> list[Problem]:
    for row in rows:
        health.add(row)
    if not running:
        health.end(folder.metrics)
    return [replace(each, cause=redact(each.cause)) for each in health.problems()]


def _describe_env(
    name: str,
    curves: EnvCurves,
    sample: GroupSample,
    eval_metric: str | None,
    rows: Sequence[Row],
    edited: Sequence[Edit],
) -> dict[str, Any]:
    groups = sample.of_env(name)
    fifth = len(groups) // 5
    rewards = curves.components.get(eval_metric or "", curves.reward)
    end = min(max(1, len(rewards) // 10), 20)
    components = sorted(curves.components.items(), key=lambda each: -len(each[1]))[:_MAX_COMPONENTS]
    evaluated = [each.step for each in curves.evaluations]
    edit = edit_between(edited, name, evaluated[0], evaluated[-1]) if len(evaluated) > 1 else None
    return {
        "name": name,
        "eval_metric": eval_metric,
        "reward": [rewards[:end].level(), rewards[-end:].level()] if len(rewards) else None,
        "left_out": left_out_of_batches(*(row.get("env", {}).get(name, {}) for row in rows)),
        "metrics": _drawn(curves.metrics),
        "components": _drawn(dict(components)),
        "weights": list(groups[-1].weights.items()) if groups else [],
        "evaluations": curves.evaluations,
        "edited_at": edit and edit.step,  # between the first evaluation and the last
        "phrase": spreading_phrase(groups[:fifth], groups[len(groups) - fifth :]),
    }


def _drawn(curves: Mapping[str, Curve]) -> list[tuple[str, dict[str, list[float]]]]:
    """As pairs: users choose some of the names, and a JavaScript object would give `constructor` a meaning."""
    return [(name, curve.drawn()) for name, curve in curves.items()]


def _notes(sample: GroupSample, trained: list[int], envs: Mapping[str, EnvCurves]) -> Iterator[str]:
    if not trained:
        yield "No step has been trained yet." if not sample.kept else "There are no metrics, so no curves."
    elif not sample.kept or sample.kept[0] > trained[0]:
        gone = f"before step {sample.kept[0]}" if sample.kept else "of every step"
        yield f"The batches {gone} are no longer kept, so their groups are not shown."
    if sample.kept and not sample.steps:
        yield f"No batch is in the chosen steps. There are batches from {sample.kept[0]} to {sample.kept[-1]}."
    elif sample.steps != sample.kept:
        yield f"The groups and the timeline are of steps {sample.steps[0]} to {sample.steps[-1]}, as was asked."
    if len(trained) > MAX_POINTS:
        yield f"Curves are averaged down to at most {MAX_POINTS} points."
    for step, why in sorted(sample.unreadable.items())[:3]:
        yield f"Some groups of step {step} can't be read: {why}"
    if len(sample.unreadable) > 3:
        yield f"Nor can some of {len(sample.unreadable) - 3} more steps."
    for name, curves in envs.items():
        if len(curves.components) > _MAX_COMPONENTS:
            yield f"{name} has {len(curves.components)} components, of which {_MAX_COMPONENTS} are drawn."
    if seen := [name for name, curves in envs.items() if any(each.training_rows for each in curves.evaluations)]:
        yield f"Some held-out examples are also training rows, in {', '.join(seen)}."


def _model_name(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _settings(config: Config) -> Iterator[tuple[str, str]]:
    values = config.model_dump(mode="json", include=_LEARNING)
    values["model"]["name"] = _model_name(config.model.name)
    # Without defaults, or an environment that one run lacks would fill the table.
    values["orchestrator"]["env"] = {
        env.label: env.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
        for env in config.orchestrator.env
    }
    return _flattened("", values)


def _unseeded(config: Config) -> str:
    """A digest that is the same for all seeds of one config."""
    values = config.model_dump(mode="json", include=_LEARNING - {"seed"})
    if shape := values["model"]["random"]:
        del shape["seed"], values["model"]["name"]
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _flattened(key: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}" if key else name, inner)
    elif value is not None and value != []:
        yield key, f"{value:g}" if isinstance(value, float) else redact(as_text(value))[:200]
