"""What the user changed between a run's starts that can move its curves, and from which step each change holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from contracts.config.changes import changes_between
from contracts.store.folder import RunFolder
from contracts.store.starts import Start

_MODULES_NAMED = 3


@dataclass(frozen=True)
class Edit:
    step: int  # the first that was made with it
    env: str | None  # None: of the whole run
    kind: Literal["code", "examples", "held_out", "config"]
    text: str


def edits(folder: RunFolder) -> list[Edit]:
    """By step. A start from which no step is left, as after a rewind, counts for nothing."""
    starts, found = folder.starts.all(), list[Edit]()
    for role in ("orchestrator", "trainer"):
        lasting: list[Start] = []
        for start in (start for start in starts if start.role == role):
            lasting = [*(earlier for earlier in lasting if earlier.holds_from < start.holds_from), start]
        for before, after in pairwise(lasting):
            found += [*_of_the_config(before, after), *of_the_environments(before, after)]
    return sorted(found, key=lambda edit: edit.step)


def of_the_environments(before: Start, after: Start) -> Iterator[Edit]:
    step = after.holds_from
    for name, new in after.environments.items():
        if not (old := before.environments.get(name)):
            continue
        # A module that came or went was imported by another, which has then changed too.
        if modules := [module for module, digest in new.code.items() if old.code.get(module, digest) != digest]:
            named = ", ".join(modules[:_MODULES_NAMED]) + (" and more" if len(modules) > _MODULES_NAMED else "")
            yield Edit(step, name, "code", f'the code of "{name}" was edited ({named})')
        if old.examples != new.examples and old.examples and new.examples:
            yield Edit(step, name, "examples", f'"{name}" has {new.examples} examples, and had {old.examples}')
        elif old.contents != new.contents and old.contents and new.contents:
            yield Edit(step, name, "examples", f'the examples of "{name}" were edited')
        if old.held_out != new.held_out and old.held_out and new.held_out:
            yield Edit(step, name, "held_out", f'"{name}" is evaluated on other examples')


def _of_the_config(before: Start, after: Start) -> Iterator[Edit]:
    for change in changes_between(before.resolved, after.resolved):
        if change.moves_curves and change.acts_in_trainer == (after.role == "trainer"):
            yield Edit(after.holds_from, change.env, "config", str(change))
