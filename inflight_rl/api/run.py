"""What `train` returns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contracts.store.evaluations import eval_points
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError


class Run:
    """A run folder, finished or not. Each attribute is read when it is asked for."""

    def __init__(self, path: str | Path) -> None:
        self._folder = RunFolder.open(Path(path))
        self.path = self._folder.path

    @property
    def step(self) -> int:
        """The newest published one."""
        return self._folder.weights.newest()

    @property
    def model(self) -> Path:
        """The newest weights, for `from_pretrained`."""
        if not (step := self.step):
            raise RunError(f"{self.path} has no weights yet. Train it for a step or more.")
        return self._folder.weights.folder(step)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `rl metrics`."""
        return self._folder.metrics.merged()

    @property
    def evals(self) -> dict[int, dict[str, float | None]]:
        """The mean held-out reward, by step and environment."""
        return {row["step"]: row["eval"] for row in self.metrics if "eval" in row}

    @property
    def evals_left_out(self) -> dict[int, dict[str, float]]:
        """The share of rollouts that each mean of `evals` leaves out, since they failed or timed out."""
        points = {row["step"]: eval_points(row) for row in self.metrics if "eval" in row}
        return {step: {name: point.left_out for name, point in by_env.items()} for step, by_env in points.items()}

    def rollouts(self, step: int | None = None, *, tokens: bool = False) -> Iterator[dict[str, Any]]:
        """The lines of `rl rollouts`."""
        from inflight_rl.data.rows import rollout_rows

        return rollout_rows(self._folder, None if step is None else [step], tokens=tokens)

    def report(self, path: str | Path | None = None) -> Path:
        """Write the page of `rl report`, and return where it is."""
        from inflight_rl.report.page import write_report

        return write_report([self.path], None if path is None else Path(path))

    def __repr__(self) -> str:
        return f"<Run {self.path} at step {self.step}>"
