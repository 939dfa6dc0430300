"""Brings a stored state in line with what the user has edited since. Only a snapshot keeps the result."""

from collections.abc import Callable, Sequence
from typing import Any

from contracts.config.scheduling import SchedulingConfig
from orchestrator.scheduling.core.journal import Entry, Failures, Place
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.order import Order, pack

REMOVED = -1


def adapt(stored: Entry, config: SchedulingConfig, specs: Sequence[LaneSpec], seed: int) -> None:
    """For every start: examples that were left out get another try, and no reward of an older code is trained on."""
    for spec in specs:
        if not (state := stored.lanes.get(spec.name)):
            continue
        recoded = state.code and state.code != spec.code
        if recoded or not config.curriculum:  # a jump in the reward, or across a gap, would look like progress
            stored.tallies.pop(spec.name, None)
            stored.streaks.pop(spec.name, None)
            for place in _places(stored, spec.name):
                place.outcome = None
        if recoded:
            for place in _places(stored, spec.name):
                _unscore(stored, place, config, config.group_size(spec.config))
        pools, failures = stored.pools.get(spec.name, {}), stored.failures.get(spec.name, {})
        failures.update({example: Failures(each.owed, min(each.in_a_row, 1)) for example, each in failures.items()})
        retried = ("failing",) if state.conditions == spec.conditions else ("failing", "unusable")
        if unusable := {example for example, pool in pools.items() if pool == "unusable" and pool in retried}:
            _go_on_without(stored, spec.name, _passed(stored, spec.name, seed) - unusable)
        pools.update({example: "normal" for example, pool in pools.items() if pool in retried})
    for name in stored.lanes.keys() - {spec.name for spec in specs} if specs else ():
        _remove_lane(stored, name, config, specs[0])


def move_examples(
    stored: Entry, config: SchedulingConfig, spec: LaneSpec, seed: int, moved: Callable[[int], int]
) -> list[int]:
    """A lane's rows have changed: `moved` gives the new position of each old one, or `REMOVED`.

    Returns the removed rows that this epoch has used. They are numbered on from the new rows, so that one which comes
    back within the epoch can be known again.
    """
    name, state = spec.name, stored.lanes[spec.name]
    pools, failures, places = stored.pools.get(name, {}), stored.failures.get(name, {}), _places(stored, name)
    passed = _passed(stored, name, seed)
    unused = {*state.returned, *(place.example for place in places)}
    unused |= {example for example, pool in pools.items() if pool == "unusable"}
    unused |= {example for example, each in failures.items() if each.owed}
    remembered = sorted(example for example in passed - unused if moved(example) == REMOVED)
    for place in places:
        if moved(place.example) == REMOVED:
            _unscore(stored, place, config, config.group_size(spec.config))
            stored.places[place.key] = None
        place.example = moved(place.example)
    state.returned = [moved(example) for example in state.returned if moved(example) != REMOVED]
    by_example: tuple[dict[str, dict[int, Any]], ...] = stored.pools, stored.failures, stored.streaks
    for table in by_example:
        table[name] = {moved(old): each for old, each in table.get(name, {}).items() if moved(old) != REMOVED}
    state.examples = spec.examples
    kept = {moved(example) for example in passed} - {REMOVED}
    _go_on_without(stored, name, kept.union(range(spec.examples, spec.examples + len(remembered))))
    return remembered


def _passed(stored: Entry, name: str, seed: int) -> set[int]:
    state = stored.lanes[name]
    return Order(name, state, seed, stored.drawn.get(name, b"") if state.edited else b"").before(state.position)


def _go_on_without(stored: Entry, name: str, drawn: set[int]) -> None:
    """The rest of the epoch is a new shuffle of all the other examples."""
    stored.lanes[name].position, stored.lanes[name].edited = 0, True
    stored.drawn[name] = pack(drawn)


def _places(stored: Entry, name: str) -> list[Place]:
    return [place for place in stored.places.values() if place and place.env == name]


def _unscore(stored: Entry, place: Place, config: SchedulingConfig, size: int) -> None:
    if place.picked and stored.counters:
        stored.lanes[place.env].quotas[0] += 1
        stored.counters.owed += size if config.batch_tokens is None else place.tokens or 0
    place.picked, place.version, place.tokens, place.outcome = False, None, None, None


def _remove_lane(stored: Entry, name: str, config: SchedulingConfig, heir: LaneSpec) -> None:
    """Its quotas go to another lane, which hands on what it can't fill."""
    for place in _places(stored, name):
        _unscore(stored, place, config, config.group_size(heir.config))
        stored.places[place.key] = None
    quotas, state = stored.lanes.pop(name).quotas, stored.lanes[heir.name]
    state.quotas = [own + inherited for own, inherited in zip(state.quotas, quotas, strict=True)]
