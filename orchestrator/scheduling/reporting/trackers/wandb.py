"""Weights & Biases: one run a lineage, which a resume goes on with.

Its rows can only be appended, and an evaluation comes late. So the curves' x axis is our own key `step`, and a file
notes what each row was. At a start W&B says how many rows it has, and the file says where that leaves off.
"""

import json
import os
import shutil
from pathlib import Path

import wandb

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.secrets import redact
from inflight_common.text import map_strings
from orchestrator.scheduling.reporting.trackers.tracker import Point, last_final_evaluation


class Client:
    def __init__(self, config: Config, folder: RunFolder, home: Path) -> None:
        given = config.trackers.wandb
        assert given is not None
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        offline = given.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        home.mkdir(parents=True, exist_ok=True)
        if offline:  # such a run can't be resumed, so it is written anew, whole
            for earlier in home.parent.glob(f"wandb/offline-run-*-{folder.lineage}"):
                shutil.rmtree(earlier)
        self._run = wandb.init(
            id=folder.lineage,
            resume=None if offline else "allow",
            mode="offline" if offline else None,
            project=given.project,
            entity=given.entity,
            name=redact(given.name or folder.path.name),
            tags=[redact(tag) for tag in given.tags],
            dir=home.parent,
            # It would also send the command line, the console, the git state and the packages, which we can't redact.
            settings=wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                disable_code=True,
                save_code=False,
                symlink=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                init_timeout=0.75 * config.trackers.timeout_s,
            ),
        )
        settings = map_strings(config.model_dump(mode="json"), lambda text, _: redact(text))
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._rows = home / f"{folder.lineage}.rows"
        self._rows.touch()
        self._count = 0
        if self._run.resumed:
            self._run.log({}, commit=False)  # only with a row begun does the client say where the run stands
            self._count = self._run.step
        held = [json.loads(line) for line in self._rows.read_text().split("\n")[:-1][: self._count]]
        os.truncate(self._rows, sum(len(_line(*row)) for row in held))
        self.last_step = max((step for step, is_evaluation in held if not is_evaluation), default=0)
        self.last_evaluation = max((step for step, is_evaluation in held if is_evaluation), default=-1)
        if self._run.resumed:  # that row stays empty
            self._count += 1
            self._note([_line(0, False)] * (self._count - len(held)))

    def send(self, points: list[Point]) -> None:
        steps = (last_final_evaluation(each.step, each.values) if each.is_evaluation else each.step for each in points)
        self._note([_line(step, point.is_evaluation) for step, point in zip(steps, points, strict=True)])
        for point in points:
            self._run.log({**point.values, "step": point.step}, step=self._count, commit=True)
            self._count += 1

    def close(self) -> None:
        self._run.finish()

    def _note(self, lines: list[str]) -> None:
        with self._rows.open("a") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())


def _line(step: int, is_evaluation: bool) -> str:
    return json.dumps([step, is_evaluation]) + "\n"
