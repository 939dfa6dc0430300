"""Accounts for every example by its content: the rows in the user's files, against the prompts that were trained on.

It reads none of the run's own counts, ids or positions.
"""

from collections import Counter, defaultdict

from testkit.chaos.env import is_long, pool_of


class Ledger:
    def __init__(self, project, witness, window):
        """An example is drawn at most `window` steps before it trains."""
        self._project, self._endings, self._window = project, witness.endings, window
        self._steps_of = defaultdict(list)  # by environment and row
        for step, groups in witness.steps.items():
            for each in groups:
                self._steps_of[each.group.env, each.row].append(step)

    def times(self, env, row, by_step=None):
        return sum(by_step is None or step <= by_step for step in self._steps_of.get((env, row), []))

    def epochs_begun(self, env, by_step=None):
        rows = self._project.steady_rows(env)
        return max(-(-self.times(env, row, by_step) // copies) for row, copies in rows.items())

    def epochs_ended(self, env, by_step):
        return min(self.times(env, row, by_step) // copies for row, copies in self._project.steady_rows(env).items())

    def groups_owed(self, epochs):
        """Of the rows that every epoch holds."""
        return sum(
            max(0, epochs * copies - self.times(env, row))
            for env in self._project.rows
            for row, copies in self._project.steady_rows(env).items()
        )

    def epochs(self):
        """Where the data ended, each row that was always there has trained exactly once in every epoch."""
        for ending in filter(lambda each: each.epochs, self._endings):
            unborn = {edit.env for edit in self._project.edits if edit.kind == "typo" and edit.step >= ending.step}
            for env in self._project.rows.keys() - unborn:
                for row, copies in self._project.steady_rows(env).items():
                    if (times := self.times(env, row, ending.step)) != ending.epochs * copies:
                        yield f"{env} trained {row!r} {times} times by step {ending.step}, in {ending.epochs} epochs"

    def turns(self):
        """No row has its next turn while another still waits for its last, but for the window's overtaking."""
        for env in self._project.rows:
            epochs = defaultdict(list)
            for row, copies in self._project.steady_rows(env).items():
                for number, step in enumerate(self._steps_of.get((env, row), [])):
                    epochs[number // copies].append(step)
            for epoch in range(1, len(epochs)):
                if (early := min(epochs[epoch])) + self._window < (late := max(epochs[epoch - 1])):
                    yield f"{env} began epoch {epoch + 1} at step {early}, and ended the one before at step {late}"

    def edited_rows(self):
        """A row that came trains in each epoch from then on, and one that went in each until then."""
        last = self._endings[-1].epochs
        for edit in filter(lambda each: each.rows, self._project.edits):
            # The epoch that was being drawn from, which the batches give away only within the window.
            first, soon = self.epochs_begun(edit.env, edit.step), edit.step + self._window + 1
            latest = max(self.epochs_begun(edit.env, soon), self.epochs_ended(edit.env, soon) + 1)
            if edit.kind == "remove-rows":
                allowed, span = range(first - 2, latest + 1), range(edit.step + 2)  # it may be in a chunk already
            else:
                allowed, span = range(last - latest + 1, last - first + 2), range(edit.step + 1, 2**60)
            for row in edit.rows:
                steps = self._steps_of.get((edit.env, row), [])
                if len(steps) not in allowed or any(step not in span for step in steps):
                    yield f"after {edit}, {row!r} trained at steps {steps}, and not {allowed} times"
                # From the next end of the data on, no doubt is left.
                for ending in (each for each in self._endings if each.epochs and each.step > edit.step):
                    by_then = self.times(edit.env, row, ending.step)
                    if edit.kind != "remove-rows" and (not by_then or len(steps) - by_then != last - ending.epochs):
                        yield f"after {edit}, {row!r} trained at steps {steps}, with {ending} and {last} epochs in all"

    def other_rows(self):
        """Each trained prompt is a row of its environment, and each row that can train did."""
        edited = {(edit.env, row) for edit in self._project.edits for row in edit.rows}
        present = {(env, row) for env, rows in self._project.rows.items() for row in rows if not is_long(row)}
        for env, row in self._steps_of.keys() - present - edited:
            yield f"{env} trained {row!r}, which is none of its usable rows"
        for env, row in present - self._steps_of.keys():
            yield f"{env} never trained {row!r}"

    def pools(self):
        """An example may have been drawn again before it was rated, and that group has the window to be trained."""
        for (env, row), steps in self._steps_of.items():
            if env == "pooled" and pool_of(row) and steps[-1] >= steps[0] + 2 * self._window:
                yield f"{row!r} left its pool, and was trained at steps {steps}"

    def coverage(self):
        kinds = Counter(edit.kind for edit in self._project.edits)
        return {
            "rows accounted for": len(self._steps_of),
            "rows that came or went": sum(len(edit.rows) for edit in self._project.edits),
            "epochs": self._endings[-1].epochs,
            "edits": kinds.total(),
            "environments added with a typo": kinds["typo"],
        }
