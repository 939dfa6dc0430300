"""Whether an environment's groups teach anything, and if they don't, why.

Chance alone gives runs of constant groups, so they are weighed in a cumulative sum: a group that teaches nothing adds
one, and one that teaches takes off `_TAUGHT_WORTH`. The sum climbs only while fewer than one in 21 teaches.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from contracts.config import Config
from contracts.config.algorithm import ADVANTAGES
from contracts.config.env import EnvConfig
from contracts.store.metrics import Row
from inflight_common.text import counted, percent
from orchestrator.scheduling.reporting.batch import shown_reward
from orchestrator.scheduling.reporting.health.problem import Problem, steps_text

LEAST_STEPS = 5
ALARM_GROUPS = 40
_START_GROUPS = 16  # enough where an environment has never taught anything
_TAUGHT_WORTH = 20
_MOST_SUM = 100  # so that five groups that teach end an alarm, however long it lasted
_LIVELY_SHARE, _LIVELY_LEAD = 0.25, 8  # only what once had so many more groups teach than this share can collapse
_MOSTLY = 0.5

_READ = "`rl check` shows replies beside their rewards and answers."
_EASIER = "If the grader is right, warm the model up with [sft], or add easier examples or partial credit."


@dataclass(frozen=True)
class _Step:
    groups: int
    reward: float
    truncated_share: float
    constant_share: float
    zero_advantage_share: float


@dataclass
class _Stretch:
    """The steps since the sum left zero."""

    first: int
    last: int
    is_start: bool
    steps: int = 0
    groups: int = 0  # those that dynamic sampling dropped included
    taught: int = 0
    sum: int = 0
    recent: deque[_Step] = field(default_factory=deque)

    def add(self, step: int, figures: _Step, groups: int, taught: int) -> None:
        self.last, self.steps = step, self.steps + 1
        self.groups, self.taught = self.groups + groups, self.taught + taught
        self.sum = min(self.sum + _excess(groups, taught), _MOST_SUM)
        self.recent.append(figures)
        while len(self.recent) > LEAST_STEPS and self._recent_groups() - self.recent[0].groups >= ALARM_GROUPS:
            self.recent.popleft()

    @property
    def is_alarming(self) -> bool:
        if self.is_start and not self.taught:
            return self.groups >= (_START_GROUPS if self.steps >= LEAST_STEPS else ALARM_GROUPS)
        return self.steps >= LEAST_STEPS and self.sum >= ALARM_GROUPS

    def lately(self, key: str) -> float:
        return float(sum(getattr(each, key) * each.groups for each in self.recent)) / self._recent_groups()

    def _recent_groups(self) -> int:
        return sum(each.groups for each in self.recent)


class LearningCheck:
    def __init__(self, config: Config, env: EnvConfig) -> None:
        self.groups = self.taught = 0
        self.problem: Problem | None = None  # the latest, which may be over
        self._config, self._env = config, env
        self._stretch: _Stretch | None = None
        self._top_reward = -math.inf
        self._is_edited = False
        self._lead = 0.0

    @property
    def is_stalled(self) -> bool:
        return self.problem is not None and not self.problem.over

    def note_edit(self, of_rewards: bool) -> None:
        """It may be the remedy, so one group that teaches now ends an alarm. And old rewards are no yardstick."""
        self._is_edited = True
        if of_rewards:
            self._top_reward = -math.inf

    def add(self, row: Row) -> int:
        """Returns how many of the step's groups taught."""
        own = row.get("env", {}).get(self._env.label, {})
        if not own.get("groups"):
            return 0
        figures = self._figures(row, own)
        taught = round(figures.groups * (1 - self._untaught_share(figures)))
        groups = figures.groups + own.get("filtered", 0)
        highest = None if self._env.eval_metric else own.get("max_reward")
        self._top_reward = max(self._top_reward, figures.reward if highest is None else highest)
        stretch = self._stretch = self._stretch or _Stretch(row["step"], row["step"], is_start=not self.groups)
        if self._is_edited:
            self._is_edited, stretch.sum = False, min(stretch.sum, 1)
            stretch.recent.clear()
        stretch.add(row["step"], figures, groups, taught)
        self.groups, self.taught = self.groups + groups, self.taught + taught
        if self._lead < _LIVELY_LEAD:
            self._lead = max(self._lead + taught - _LIVELY_SHARE * groups, 0)
        if stretch.sum <= 0:
            self._stretch, self.problem = None, self.problem and replace(self.problem, over=True)
        elif _excess(groups, taught) > 0 and (self.is_stalled or stretch.is_alarming):
            self.problem = self.diagnose()
        return taught

    def diagnose(self) -> Problem | None:
        """Why the latest groups taught nothing, however few they are."""
        if (stretch := self._stretch) is None:
            return None
        name, why, advice = self._explain(stretch)
        if name == "solved" and stretch.lately("zero_advantage_share") < _MOSTLY:
            return None  # a length penalty is meant to go on from here
        taught = f"only {stretch.taught}" if stretch.taught else "none"
        state = {"solved": "is solved", "collapsed": "has collapsed"}.get(name, "teaches nothing")
        cause = (
            f'"{self._env.label}" {state}: {taught} of its {counted(stretch.groups, "group")} in '
            f"{steps_text(stretch.first, stretch.last)} gave a learning signal. {why}"
        )
        return Problem(name, self._env.label, stretch.first, cause, advice, stretch.groups, benign=name == "solved")

    def check_collecting(self, step: int, counts: Row) -> Problem | None:
        """Dynamic sampling can hold a step back for long, and until it is sealed, no row of metrics says so."""
        dropped = counts.get("filtered", 0)
        groups = counts.get("rollouts_scored", 0) // self._config.orchestrator.group_size(self._env)
        if self.is_stalled or _excess(groups, groups - dropped) < ALARM_GROUPS:
            return None
        cause = (
            f'"{self._env.label}" holds up the next step: dynamic sampling has dropped {dropped:,} of its '
            f"{counted(groups, 'group')}, since all rollouts of a group got the same reward."
        )
        advice = f"{_READ} Its examples may be too hard or too easy, or sampling.max_tokens too low."
        return Problem("all_filtered", self._env.label, step, cause, advice, dropped)

    def _figures(self, row: Row, own: Row) -> _Step:
        constant, unused = own["constant_share"], own.get("zero_advantage_share")
        if unused is None:  # an older run: its trainer names the environments whose tokens it trained
            is_trained = self._env.label in row.get("train_env", {self._env.label})
            unused = 1.0 if not is_trained else constant if self._learns_from_differences else 0.0
        return _Step(own["groups"], shown_reward(self._env, own)[1] or 0.0, own["truncated_share"], constant, unused)

    @property
    def _learns_from_differences(self) -> bool:
        """A teacher, or the user's own advantage, may teach from a group whose rewards are all equal."""
        return not self._env.teacher and self._config.trainer.algorithm.advantage in ADVANTAGES

    def _untaught_share(self, figures: _Step) -> float:
        # A length penalty gives a constant group advantages, but they teach nothing of the task.
        return max(figures.zero_advantage_share, figures.constant_share * self._learns_from_differences)

    def _explain(self, stretch: _Stretch) -> tuple[str, str, str]:
        """A name, the reason, and what to do."""
        orchestrator, algorithm = self._config.orchestrator, self._config.trainer.algorithm
        dead = "dead_start" if stretch.is_start else "dead"
        reward, truncated = stretch.lately("reward"), stretch.lately("truncated_share")
        alike = f"Rewards are equal within a group, and {reward:z.3g} on average."
        if stretch.lately("zero_advantage_share") < _MOSTLY:
            alike += " Only the length penalty is trained on."
        if orchestrator.group_size(self._env) == 1 and self._learns_from_differences:
            return dead, "A group of one rollout has no advantage.", "Set rollouts_per_example to 2 or more."
        if algorithm.mask_truncated and truncated >= _MOSTLY:
            why = f"{percent(truncated)} of its rollouts are truncated, and mask_truncated leaves those out."
            return dead, why, truncation_advice(self._config, self._env)
        if stretch.lately("constant_share") < _MOSTLY or not self._learns_from_differences:
            return dead, "Every advantage is 0.", f'Check trainer.algorithm.advantage, now "{algorithm.advantage}".'
        top = max(self._top_reward, orchestrator.eval.pass_reward if orchestrator.eval else 1.0)
        if reward >= top - 0.1 * abs(top):
            if stretch.is_start:
                return dead, alike, f"Its examples are too easy, or its grader passes anything. {_READ}"
            return "solved", alike, "Read some replies in `rl report`. If they are right, give it harder examples."
        if truncated >= _MOSTLY:
            why = f"{alike} {percent(truncated)} of its rollouts are truncated."
            return dead, why, truncation_advice(self._config, self._env)
        if self._lead < _LIVELY_LEAD:
            return dead, alike, f"{_READ} {_EASIER}"
        advice = (
            f"Read its replies in `rl report`. If they have become alike, `rl rewind` to before step {stretch.first}, "
            "and lower trainer.lr or raise trainer.algorithm.entropy_weight. If not, check its grader."
        )
        return "collapsed", alike, advice


def truncation_advice(config: Config, env: EnvConfig) -> str:
    """What to do about truncated rollouts."""
    max_tokens = config.orchestrator.sampling_of(env).max_tokens
    limits = {"sampling.max_tokens": max_tokens, "model.max_seq_len": config.model.max_seq_len}
    given = [f"{key} (now {value})" for key, value in (limits | {"max_turns": env.max_turns}).items() if value]
    return f"Raise {' or '.join(given)}."


def _excess(groups: int, taught: int) -> int:
    return groups - taught - _TAUGHT_WORTH * taught
