"""Where things lie in a run folder, and how far they say that the run has come."""

from functools import cached_property
from pathlib import Path

from contracts.store.batches import Batches, read_position
from contracts.store.lineages import Lineages
from contracts.store.metrics import Metrics
from contracts.store.processes import Processes
from contracts.store.starts import Starts
from contracts.store.weights import Weights
from inflight_common.errors import DamagedFileError


class RunLayout:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.batches = Batches(self.path / "batches")
        self.weights = Weights(self.path / "weights")
        self.metrics = Metrics(self.path / "metrics")
        self.processes = Processes(self.path / "processes")
        self.lineages = Lineages(self.path)
        self.starts = Starts(self.path / "config")
        self.checkpoints = self.path / "checkpoints"  # the trainer's, as step_N
        self.journal = self.path / "journal"  # the orchestrator's
        self.examples = self.path / "examples"  # likewise
        self.evals = self.path / "evals"
        self.logs = self.path / "logs"
        self.quarantine = self.path / "aside"

    @cached_property
    def lineage(self) -> str:
        return self.lineages.newest().name

    @cached_property
    def origin(self) -> int:
        """The version that the run began with: 0, unless it is a fork."""
        return self.lineages.read(0).step

    def rl_origin(self) -> int:
        """The version that RL begins with: the last of the supervised steps, if the run has any."""
        newest = self.starts.newest()
        return max(self.origin, newest.sft_steps if newest else 0)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def trained_step(self) -> int:
        """The newest step that has been trained. Its row of metrics is written before its weights."""
        return max(self.weights.newest(), self.metrics.last_step("trainer"), self.origin)

    def has_trained_on(self, env: str) -> bool:
        """Whether a batch holds one of its groups. Where that can't be told, it is taken to."""
        rows, sealed = self.metrics.read("orchestrator")[0], max(self.batches.newest(), self.trained_step())
        for step in range(self.rl_origin() + 1, sealed + 1):
            if step not in rows or rows[step].get("env", {}).get(env, {}).get("groups"):
                return True
        try:
            return any(group.env == env for group in self.batches.summaries(sealed + 1))
        except DamagedFileError:
            return True

    def position(self, step: int) -> bytes | None:
        """The scheduler's state as a step was sealed, or the place in the demonstrations. None at the origin."""
        if step == self.origin:
            return None
        try:
            return read_position(self.batches.folder(step))
        except DamagedFileError:
            if not self.checkpoint(step).exists():
                raise
        return read_position(self.checkpoint(step))
