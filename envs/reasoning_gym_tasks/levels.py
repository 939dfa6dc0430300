"""A task's settings at each level of difficulty."""

from collections.abc import Mapping, Sequence
from typing import Any

from reasoning_gym.coaching.attributes import RangeAttributeDefinition
from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode
from reasoning_gym.factory import create_curriculum, has_curriculum

Levels = int | Mapping[str, Mapping[str, Sequence[Any]]]  # how many of its own, or by task a list for each setting


def settings_by_level(name: str, levels: Levels) -> list[dict[str, Any]]:
    if isinstance(levels, int) and levels > 0:
        return _its_own(name, levels)
    table = levels.get(name) if isinstance(levels, Mapping) else None
    columns = list(table.values()) if isinstance(table, Mapping) else []
    if not table or not all(isinstance(each, list) and each and len(each) == len(columns[0]) for each in columns):
        raise ValueError(
            f"levels must be a positive number, or give {name} lists of one length, "
            f"such as levels.{name} = {{ max_value = [10, 100, 1000] }}"
        )
    return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]


def _its_own(name: str, count: int) -> list[dict[str, Any]]:
    if not has_curriculum(name):
        raise ValueError(f"reasoning-gym has no levels for {name}. Give levels.{name} a list for each setting")
    curriculum, context = create_curriculum(name), DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND)
    attributes = curriculum.attributes.values()
    keys = [
        key
        for each in attributes
        for key in (
            (each.lower_field_name, each.upper_field_name)
            if isinstance(each, RangeAttributeDefinition)
            else (each.field_name,)
        )
    ]
    found: list[dict[str, Any]] = []
    for level in range(min(count, max(len(each.levels) for each in attributes))):
        curriculum.set_global_level(level)
        config = curriculum.generate_configuration(context=context)
        if (settings := {key: getattr(config, key) for key in keys}) not in found:
            found.append(settings)
    return found
