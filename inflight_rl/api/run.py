"""What `train` returns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contracts.store.evaluations import eval_points
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_rl.data.demonstrations import Demonstrations, write_from_run
from inflight_rl.data.rows import choose_steps, rollout_rows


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
        if self._folder.weights.parent(step) is not None:
            raise RunError(f"the model of step {step} is {self._folder.weights.whereabouts(step)}")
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
        return rollout_rows(self._folder, None if step is None else [step], tokens=tokens)

    def demonstrations(
        self, path: str | Path, *, min_reward: float | None = None, step: int | range | None = None
    ) -> Demonstrations:
        """Write the rollouts that reach a reward to a .jsonl or .parquet file, as `rl rollouts` does."""
        if not isinstance(step, int | range | None) or step == range(0):
            raise ConfigError(f"step is {step!r}. Give a number, or a range such as range(10, 21).")
        steps = choose_steps(self._folder, range(step, step + 1) if isinstance(step, int) else step)
        return write_from_run(self._folder, steps, Path(path), min_reward)

    def report(self, path: str | Path | None = None) -> Path:
        """Write the page of `rl report`, and return where it is."""
        from inflight_rl.report.page import write_report

        return write_report([self.path], None if path is None else Path(path))

    def __repr__(self) -> str:
        return f"<Run {self.path} at step {self.step}>"
