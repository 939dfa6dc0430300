"""A run's health, told from its metrics, config and edits alone. So every reader finds the same, also in older runs."""

from collections.abc import Iterator, Mapping, Sequence

from contracts.config import Config
from contracts.store.edits import Edit
from contracts.store.evaluations import left_out_of_evaluation
from contracts.store.metrics import Metrics, Row
from inflight_common.text import percent
from orchestrator.scheduling.reporting.health.dropped import DroppedCheck
from orchestrator.scheduling.reporting.health.learning import LEAST_STEPS, LearningCheck
from orchestrator.scheduling.reporting.health.problem import Problem, steps_text

_EVALUATION_LEFT_OUT = 0.1


class Health:
    """Takes each row once, in bounded memory."""

    def __init__(self, config: Config, edits: Sequence[Edit] = ()) -> None:
        self._edits = edits
        self._learning = {env.label: LearningCheck(config, env) for env in config.orchestrator.env}
        self._dropped = {env.label: DroppedCheck(config, env) for env in config.orchestrator.env}
        self._steps = self._step = 0
        self._no_gradient = range(0)  # the latest steps that had a learning signal, while none had a gradient
        self._no_gradient_steps = 0
        self._evaluation: Row | None = None

    def add(self, row: Row) -> None:
        """A step's row, an evaluation's, or both in one."""
        if "eval_env" in row:
            self._evaluation = row
        if "env" not in row:
            return
        edited = {edit.env for edit in self._edits if self._step < edit.step <= row["step"]}
        for name in self._learning.keys() if None in edited else self._learning.keys() & edited:
            self._learning[name].note_edit(of_rewards=name in edited)
            self._dropped[name].note_edit()
        self._steps, self._step = self._steps + 1, row["step"]
        taught = sum(learning.add(row) for learning in self._learning.values())
        for dropped in self._dropped.values():
            dropped.add(row)
        if self._steps >= LEAST_STEPS and self.has_never_taught:
            self._name_dead_start()
        if row.get("grad_norm", 1):
            self._no_gradient, self._no_gradient_steps = range(0), 0
        elif taught:
            self._no_gradient = range(self._no_gradient.start or self._step, self._step + 1)
            self._no_gradient_steps += 1

    def end(self, metrics: Metrics) -> None:
        """No more steps will come. The last examples of an epoch may have been lost in a step that stayed empty."""
        if (row := metrics.last("orchestrator")) and row["step"] == self._step + 1 and "groups" not in row:
            self.add(row)
        if self.has_never_taught:
            self._name_dead_start()

    @property
    def has_never_taught(self) -> bool:
        envs = self._learning.values()
        return any(each.groups for each in envs) and not any(each.taught for each in envs)

    @property
    def is_stalled(self) -> bool:
        """The run as a whole is learning nothing."""
        idle = [each.is_stalled or self._dropped[name].is_set_aside for name, each in self._learning.items()]
        return self.has_never_taught or self._no_gradient_steps >= LEAST_STEPS or (bool(idle) and all(idle))

    def problems(self, collecting: Mapping[str, Row] | None = None, resumed_at: int = 0) -> list[Problem]:
        """The gravest kinds first. `collecting` has each environment's counts for the step that is not yet sealed.

        A resume may have mended anything, so older problems are withheld until its first step, `resumed_at`, is in.
        """
        found = [self._gradient(), *(each.problem for each in self._learning.values())]
        for name, counts in (collecting or {}).items():
            if name in self._learning:
                found.append(self._learning[name].check_collecting(self._step + 1, counts))
        for name, dropped in self._dropped.items():
            found += [
                each for each in dropped.problems() if each.name != "masked" or not self._learning[name].is_stalled
            ]
        withheld = range(resumed_at if 0 < self._step < resumed_at else 0)
        return [each for each in (*found, *self._evaluations()) if each and each.step not in withheld]

    def _name_dead_start(self) -> None:
        for learning in self._learning.values():
            learning.problem = learning.diagnose()

    def _gradient(self) -> Problem | None:
        if self._no_gradient_steps < LEAST_STEPS:
            return None
        first, last = self._no_gradient[0], self._no_gradient[-1]
        cause = f"The gradient was 0 or not finite in {steps_text(first, last)}, though rollouts had advantages."
        advice = (
            "If masked_share or clipped_share is 1 in `rl metrics`, widen the bounds in [trainer.algorithm]. "
            "A loss of your own must depend on `logprobs`."
        )
        return Problem("no_gradient", None, first, cause, advice, self._no_gradient_steps)

    def _evaluations(self) -> Iterator[Problem]:
        if (row := self._evaluation) is None:
            return
        for name, result in row["eval_env"].items():
            if (share := left_out_of_evaluation(result)) >= _EVALUATION_LEFT_OUT:
                step, timeouts = row["step"], result.get("timeouts", 0)
                cause = (
                    f'The evaluation of "{name}" at step {step} leaves out {percent(share)} of its rollouts, which '
                    f"{'timed out or failed' if timeouts else 'failed'}."
                )
                mend = f"Mend what evals/step_{step}.jsonl shows" + ", or raise rollout_timeout_s" * bool(timeouts)
                yield Problem("evaluation_incomplete", name, step, cause, f"{mend}. `rl eval` repeats it.")
