"""The scenarios of a file of workloads or of a run, under the user's settings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_rl.plan.measured import MeasuredRun, measure
from inflight_rl.plan.scenario import Scenario, check_length
from inflight_rl.plan.workloads import read_workloads


def scenarios(
    source: Path, only: str | None, steps: int | None, seed: int, keys: dict[str, Any]
) -> Iterator[tuple[Scenario, MeasuredRun | None]]:
    """`steps` and `keys` replace the source's."""
    if source.is_dir():
        if only:
            raise ConfigError(f"--only picks a workload from a file, and {source} is a folder. Remove it.")
        measured = measure(RunFolder.open(source), seed)
        yield _overridden(measured.scenario, keys, steps), measured
        return
    workloads = read_workloads(source)
    if only is not None and only not in workloads:
        raise ConfigError(f"{source} has no workload {only!r}. It has {', '.join(map(repr, workloads))}.")
    for name, workload in workloads.items():
        if only in (None, name):
            yield _overridden(workload.scenario(name, seed), keys, steps), None


def _overridden(scenario: Scenario, keys: dict[str, Any], steps: int | None) -> Scenario:
    try:
        check_length(steps or scenario.steps, scenario.config.batch_size)
        return replace(scenario.with_keys(**keys), steps=steps or scenario.steps)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"--{problem['loc'][0]} {problem['msg'].removeprefix('Input ')}.") from None
    except ValueError as error:
        raise ConfigError(str(error)) from None
