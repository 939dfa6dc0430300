"""How a config differs from the one that a run was started with, and which differences make it another run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from contracts.config.run import Config

_HARMFUL = [
    "seed",
    "model.name",
    "model.chat_template",
    "orchestrator.batch_size",
    "orchestrator.batch_tokens",
    "orchestrator.rollouts_per_example",
    "orchestrator.max_staleness",
    "orchestrator.env.*.id",
    "orchestrator.env.*.args.*",
    "orchestrator.env.*.rollouts_per_example",
    "trainer.lora",
    "trainer.lora.*",
]


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        if ".args." in self.key or isinstance(self.old or self.new, dict):  # args may hold a token
            return f"{self.key} was {'added' if self.old is None else 'removed' if self.new is None else 'changed'}"
        return f"{self.key} was {json.dumps(self.old)} and is now {json.dumps(self.new)}"


def changed_keys(saved: dict[str, Any], config: Config) -> list[Change]:
    return list(_differences("", _comparable(Config.model_validate(saved)), _comparable(config)))


def is_harmful(change: Change) -> bool:
    removed_env = change.key.startswith("orchestrator.env.") and change.new is None and isinstance(change.old, dict)
    return (removed_env and "id" in change.old) or any(fnmatchcase(change.key, pattern) for pattern in _HARMFUL)


def _comparable(config: Config) -> dict[str, Any]:
    values = config.model_dump(mode="json", exclude={"output_dir"})  # a run folder may be moved
    envs = zip(config.orchestrator.env, values["orchestrator"]["env"], strict=True)
    values["orchestrator"]["env"] = {env.label: dumped for env, dumped in envs}
    return values


def _differences(key: str, old: Any, new: Any) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from _differences(f"{key}.{name}" if key else name, old.get(name), new.get(name))
    elif old != new:
        yield Change(key, old, new)
