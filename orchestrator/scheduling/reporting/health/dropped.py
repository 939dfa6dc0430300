"""What an environment keeps from training: its examples, its rollouts, or all of itself."""

from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from contracts.config import Config
from contracts.config.env import EnvConfig
from contracts.store.metrics import Row
from inflight_common.text import counted, percent
from orchestrator.scheduling.reporting.health.learning import LEAST_STEPS, truncation_advice
from orchestrator.scheduling.reporting.health.problem import Problem, steps_text

_RECENT_STEPS = 20
_LEAST_FAILURES = 10
_FAILING_SHARE = 0.1
_MASKED_SHARE = 0.5
_ACTIVITY = ("rollouts_scored", "rollouts_inflight", "rollouts_waiting", "groups_scoring")
_POOLS = ("pool_failing", "pool_unusable")
_FAILURES = "logs/failures.jsonl"


class DroppedCheck:
    def __init__(self, config: Config, env: EnvConfig) -> None:
        self.set_aside: Problem | None = None  # the latest, which may be over
        self._config, self._env = config, env
        self._recent: deque[tuple[int, Row]] = deque(maxlen=_RECENT_STEPS)
        self._epoch = self._trained_groups = self._lost_groups = 0
        self._first_loss = self._last_loss = 0
        self._filled_since: dict[str, int] = {}  # by pool
        self._failures_since_scored = self._lost_since_scored = 0
        self._last_failure = ""

    @property
    def is_set_aside(self) -> bool:
        return self.set_aside is not None and not self.set_aside.over

    def note_edit(self) -> None:
        self._recent.clear()

    def add(self, row: Row) -> None:
        if (own := row.get("env", {}).get(self._env.label)) is None:
            return
        step: int = row["step"]
        self._last_failure = own.get("last_failure", self._last_failure)
        self._count_given_up(step, own)
        self._recent.append((step, own))
        self._filled_since = {pool: self._filled_since.get(pool, step) for pool in _POOLS if own.get(pool)}
        if own.get("rollouts_scored"):
            self._failures_since_scored = self._lost_since_scored = 0
        self._failures_since_scored += own.get("failures", 0) + own.get("timeouts", 0)
        self._lost_since_scored += own.get("replaced", 0)
        if not own.get("set_aside", self._looks_set_aside(own)):
            self.set_aside = self.set_aside and replace(self.set_aside, over=True)
        elif not self.is_set_aside:
            self.set_aside = self._describe_set_aside(step)

    def problems(self) -> Iterator[Problem]:
        if self.set_aside:
            yield self.set_aside
        if self._recent:
            examples = [self._given_up(), *map(self._left_out, _POOLS)]
            yield from filter(None, [*examples, self._failing(), self._timing_out(), self._masked()])

    def _count_given_up(self, step: int, own: Row) -> None:
        """Their examples are drawn again as the epoch ends, and `pool_failing` has those that fail again.

        An older run has no such pool, and lost them for the epoch.
        """
        if "pool_failing" in own:
            if self._config.orchestrator.max_epochs:
                return
            if own["epoch"] != self._epoch:
                self._epoch, self._trained_groups, self._lost_groups = own["epoch"], 0, 0
        self._trained_groups += own.get("groups", 0)
        if lost := own.get("replaced"):
            self._first_loss, self._last_loss = self._first_loss if self._lost_groups else step, step
            self._lost_groups += lost

    def _looks_set_aside(self, own: Row) -> bool:
        """An older run does not record it."""
        failed_for_good = self._lost_since_scored >= self._config.orchestrator.max_failed_groups
        return failed_for_good and not any(own.get(key) for key in _ACTIVITY)

    def _describe_set_aside(self, step: int) -> Problem:
        failures = self._failures_since_scored
        after = f", after {counted(failures, 'failed rollout')}" if failures else ""
        cause = f'"{self._env.label}" was set aside by step {step}{after}. The others took its places.{self._quoted()}'
        advice = f"Mend what {_FAILURES} shows, then stop the run and resume it, which takes the environment back."
        return Problem("set_aside", self._env.label, step, cause, advice, failures)

    def _given_up(self) -> Problem | None:
        own = self._recent[-1][1]
        if not (lost := self._lost_groups) or own.get("pool_failing") or self.is_set_aside:
            return None
        cause = (
            f'"{self._env.label}" lost {lost:,} of {counted(lost + self._trained_groups, "example")} drawn, in '
            f"{steps_text(self._first_loss, self._last_loss)}: their groups failed, and were not trained on."
        )
        advice = f"Mend what {_FAILURES} shows, or raise orchestrator.max_retries. They come again after an epoch."
        return Problem("examples_lost", self._env.label, self._first_loss, cause + self._quoted(), advice, lost)

    def _left_out(self, pool: str) -> Problem | None:
        own = self._recent[-1][1]
        if not (count := own.get(pool)):
            return None
        examples = sum(size for key, size in own.items() if key.startswith("pool_"))
        cause = f'"{self._env.label}" leaves out {count:,} of its {counted(examples, "example")}, '
        if pool == "pool_failing":
            name, cause = "examples_lost", f"{cause}for failing or hanging again and again.{self._quoted()}"
            advice = f"Mend what {_FAILURES} shows. A resume tries them again."
        else:
            name, cause = "examples_too_long", f"{cause}for a prompt that does not fit the context."
            advice = (
                f"Raise model.max_seq_len (now {self._config.model.max_seq_len}) and resume. {_FAILURES} lists them."
            )
        return Problem(name, self._env.label, self._filled_since[pool], cause, advice, count)

    def _failing(self) -> Problem | None:
        failed, timeouts = (
            self._lately("failures"),
            max(self._lately("timeouts") - self._lately("timeout_penalties"), 0),
        )
        if self._env.timeout_reward is not None:  # an older run does not count those that it scored
            timeouts = 0
        share = (failed + timeouts) / max(failed + timeouts + self._lately("rollouts_scored"), 1)
        if failed + timeouts < _LEAST_FAILURES or share < _FAILING_SHARE or self.is_set_aside:
            return None
        first, last = self._recent[0][0], self._recent[-1][0]
        what = "timed out" if not failed else "failed" if not timeouts else "failed or timed out"
        cause = (
            f'"{self._env.label}" is failing: {percent(share)} of its rollouts in {steps_text(first, last)} {what}, '
            f"and its reward is that of the others.{self._quoted()}"
        )
        advice = f"Mend what {_FAILURES} shows." + " For slow ones, raise rollout_timeout_s." * bool(timeouts)
        return Problem("failing", self._env.label, first, cause, advice, failed + timeouts)

    def _timing_out(self) -> Problem | None:
        penalties = self._lately("timeout_penalties")
        share = penalties / max(self._lately("rollouts_scored"), penalties, 1)
        if penalties < _LEAST_FAILURES or share < _FAILING_SHARE:
            return None
        first, last = self._recent[0][0], self._recent[-1][0]
        cause = (
            f'"{self._env.label}" often times out: {percent(share)} of its rollouts in {steps_text(first, last)} '
            "were trained on with a timeout's penalty for a reward."
        )
        advice = "Raise rollout_timeout_s or scoring_timeout_s, or lower sampling.max_tokens or max_turns."
        return Problem("timing_out", self._env.label, first, cause, advice, penalties)

    def _masked(self) -> Problem | None:
        trained = [(step, own) for step, own in self._recent if own.get("rollouts")]
        if not self._config.trainer.algorithm.mask_truncated or len(trained) < LEAST_STEPS:
            return None
        masked = round(sum(own["truncated_share"] * own["rollouts"] for _, own in trained))
        if (share := masked / self._lately("rollouts")) < _MASKED_SHARE:
            return None
        first, last = trained[0][0], trained[-1][0]
        cause = (
            f'"{self._env.label}" trains on few of its rollouts: {percent(share)} of those in '
            f"{steps_text(first, last)} are truncated, and mask_truncated leaves those out."
        )
        return Problem("masked", self._env.label, first, cause, truncation_advice(self._config, self._env), masked)

    def _lately(self, key: str) -> int:
        return sum(own.get(key, 0) for _, own in self._recent)

    def _quoted(self) -> str:
        return f" The last failure was {self._last_failure.rstrip('.')}." if self._last_failure else ""
