"""Evaluations beside training: before step 1, at an interval, and at the end."""

import time
from collections.abc import Callable
from pathlib import Path

import anyio
from loguru import logger

from contracts.config.orchestrator import EvalConfig
from contracts.store import files
from contracts.store.evaluations import failed_envs, ranked_rewards
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row
from contracts.store.retention import best_versions
from inflight_common.errors import RunError
from inflight_common.runtime.waiting import Wait
from orchestrator.protocol.messages import Loaded
from orchestrator.scheduling.evaluation.round import EvalRound
from orchestrator.scheduling.reporting.progress import describe_evaluation, say
from orchestrator.scheduling.servers.fleet import Fleet

_NEVER = 1 << 62


class EvalSchedule:
    def __init__(
        self,
        config: EvalConfig,
        envs: dict[str, Loaded],
        folder: RunFolder,
        fleet: Fleet,
        last_step: Callable[[], int | None],
    ) -> None:
        self._config = config
        self._envs = envs
        self._folder = folder
        self._fleet = fleet
        self._last_step = last_step
        # Servers can go back to the base model, but not to where a fork began its supervised steps.
        self._origins = [0] * (config.hold_version and not folder.origin) + [folder.rl_origin()]
        self.running: EvalRound | None = None
        rows = folder.metrics.read("eval")[0]
        if failed_envs(rows.get(fleet.published, {})):
            del rows[fleet.published]  # it runs again, and its new line counts
        self._rewards = {version: ranked_rewards(row) for version, row in rows.items()}
        self._failed: list[str] = []  # the environments that the latest evaluation has no mean for
        self.done = max(self._rewards, default=-1)
        files.clear_staging(folder.evals)
        # A resume may have switched evaluation on, or shortened its interval, after versions now due were pruned.
        self._resumed_at, self._kept_then = fleet.published, {0, *folder.weights.versions()}
        self._hold()
        for name, loaded in envs.items():
            if loaded.eval_on_training_rows:
                logger.warning(
                    "{}: {} of the {} examples it is evaluated on are training rows. Give it an eval_dataset apart.",
                    *(name, loaded.eval_on_training_rows, loaded.eval_examples),
                )

    def needs(self, version: int) -> bool:
        return self._config.hold_version and version > self.done and self._after(version - 1) == version

    def best(self, count: int) -> list[int]:
        """The best evaluated versions whose weights are still there."""
        kept = self._folder.weights.versions() if count else []
        return best_versions(count, {version: self._rewards.get(version, {}) for version in kept})

    def take_due(self) -> EvalRound | None:
        """The next evaluation, once a server can take its calls. Ask whenever the fleet changes, and `record` it."""
        version = self._next()
        if self.running or version is None or version > self._fleet.published:
            return None
        if any(route.serves(version, version if self._config.hold_version else None) for route in self._fleet.routes):
            self.running = EvalRound(version, self._config, self._envs)
        return self.running

    async def record(self, evaluation: EvalRound) -> None:
        """Waits for its end, and saves it."""
        await evaluation.wait()
        row = await anyio.to_thread.run_sync(self._save, evaluation)
        self._rewards[evaluation.version], self._failed = ranked_rewards(row), failed_envs(row)
        self.done, self.running = evaluation.version, None
        self._hold()

    async def finish(self, timeout_s: float) -> None:
        """Once training has ended: waits for the evaluations that are left."""
        while (version := self._next()) is not None:
            advice = "For a longer one, raise stall_timeout_s."
            wait = Wait(f"the evaluation of step {version} from the servers and workers", timeout_s, advice)
            await wait.until(lambda: self._next() != version)
        if self._failed:
            raise RunError(
                f'training has finished, but every example of "{self._failed[0]}" failed in the last evaluation. The '
                f"causes are in {self._transcripts(self.done)}. Mend them, and the same command evaluates again."
            )

    def _save(self, evaluation: EvalRound) -> Row:
        elapsed_s = time.monotonic() - evaluation.started
        version, figures = evaluation.version, evaluation.figures()
        transcripts = self._transcripts(version)
        transcripts.unlink(missing_ok=True)  # of one that failed, or that a crash cut off before its figures
        files.commit_file(transcripts, evaluation.transcript_lines())
        rewards = {name: result["reward"] for name, result in figures.items() if result["reward"] is not None}
        row = {"eval": rewards, "eval_env": figures, "eval_s": elapsed_s}
        self._folder.metrics.append("eval", version, row)
        say(f"eval at step {version}  {'  '.join(describe_evaluation(*each) for each in figures.items())}")
        return row

    def _transcripts(self, version: int) -> Path:
        return self._folder.evals / f"step_{version}.jsonl"

    def _hold(self) -> None:
        """This counts as a change of the fleet even where nothing is held, so the next evaluation is asked for."""
        version = self._next() if self._config.hold_version else None
        self._fleet.hold(version, None if version is None else self._after(version))

    def _next(self) -> int | None:
        return self._after(self.done)

    def _after(self, version: int) -> int | None:
        due = self._scheduled_after(version)
        while due is not None and due < self._resumed_at and due not in self._kept_then:
            due = self._scheduled_after(due)
        return due

    def _scheduled_after(self, version: int) -> int | None:
        """The first version due after this one. While the end is unknown and there is no interval, a far one."""
        last, interval = self._last_step(), self._config.interval or _NEVER
        for origin in self._origins:
            if version < origin:
                return origin
        if last is not None and version >= last:
            return None
        return min((version // interval + 1) * interval, _NEVER if last is None else last)
