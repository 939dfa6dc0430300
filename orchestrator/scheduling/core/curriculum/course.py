"""One environment's part in the curriculum: what its groups have shown, and so the chance of each example."""

from orchestrator.protocol.levels import Levels
from orchestrator.scheduling.core.curriculum.history import History, add, history
from orchestrator.scheduling.core.curriculum.rules import Rule
from orchestrator.scheduling.core.journal import Entry, Journal, Outcome, Tally

# No example is out for good, and a draw passes over about a hundred at most.
_LEAST_CHANCE = 0.01
_AFTER_CONSTANT_GROUP = 0.5
_LONGEST_STREAK = 7  # at which the chance is the least


class Course:
    def __init__(
        self, name: str, levels: Levels | None, rule: Rule[float] | None, stored: Entry, journal: Journal
    ) -> None:
        """Without a `rule`, all examples are drawn alike."""
        self.tallies = stored.tallies.get(name, {})  # by level; that of None is of the whole environment
        streaks = stored.streaks.get(name, {}) if rule and not levels else {}
        self.streaks = {example: count for example, count in streaks.items() if count}
        self._name, self._levels, self._rule, self._journal = name, levels, rule, journal
        self._chances: dict[float, float] = {}  # by level, for `_chances_step`
        self._chances_step: int | None = None

    def count(self, example: int, outcome: Outcome, version: int) -> None:
        for level in (None, self._levels[example]) if self._levels else (None,):
            tally = self.tallies.setdefault(level, Tally(version, outcome.reward))
            add(tally, outcome, version)
            self._journal.entry.tallies.setdefault(self._name, {})[level] = tally
        self._chances_step = None
        if self._rule and not self._levels and (example in self.streaks or not outcome.teaches):
            streak = 0 if outcome.teaches else min(self.streaks.get(example, 0) + 1, _LONGEST_STREAK)
            self.streaks[example] = self._journal.entry.streaks.setdefault(self._name, {})[example] = streak
            if not streak:
                del self.streaks[example]

    def history(self) -> History:
        strata = map(self._tally, self._levels.values if self._levels else [None])
        return history(self._tally(None), list(strata))

    def chance(self, example: int) -> float:
        """That an epoch draws it, and doesn't pass over it."""
        if not self._rule:
            return 1
        if not self._levels:
            return max(_AFTER_CONSTANT_GROUP ** self.streaks.get(example, 0), _LEAST_CHANCE)
        if self._chances_step != (step := self._journal.counters.frozen):
            tallies = {level: self._tally(level) for level in self._levels.values}
            weights = self._rule({level: history(each, [each]) for level, each in tallies.items()}, max(step, 1))
            most = max(weights.values())
            self._chances = {level: max(weight / most, _LEAST_CHANCE) for level, weight in weights.items()}
            self._chances_step = step
        return self._chances[self._levels[example]]

    def _tally(self, level: float | None) -> Tally:
        return self.tallies.get(level) or Tally(0, 0.0)
