"""How a config differs from the one that a run was started with, and which differences make it another run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from contracts.config.run import Config
from contracts.secrets import without_references

_OF_THE_WEIGHTS = ["model.name", "trainer.lora", "trainer.lora.*"]
_OF_THE_DATA = [
    "seed",
    "model.chat_template",
    "orchestrator.batch_size",
    "orchestrator.batch_tokens",
    "orchestrator.rollouts_per_example",
    "orchestrator.max_staleness",
    "orchestrator.env.*.id",
    "orchestrator.env.*.args.*",
    "orchestrator.env.*.rollouts_per_example",
]
_ENVS = "orchestrator.env"


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        if isinstance(self.old, dict | list) or isinstance(self.new, dict | list):
            return f"{self.key} was {'added' if self.old is None else 'removed' if self.new is None else 'changed'}"
        return f"{self.key} was {json.dumps(self.old)} and is now {json.dumps(self.new)}"

    @property
    def unfits_weights(self) -> bool:
        """Not even a fork can take it."""
        return any(fnmatchcase(self.key, pattern) for pattern in _OF_THE_WEIGHTS)

    @property
    def is_harmful(self) -> bool:
        removed_env = self.key.startswith(f"{_ENVS}.") and self.new is None and isinstance(self.old, dict)
        of_the_data = any(fnmatchcase(self.key, pattern) for pattern in _OF_THE_DATA)
        return self.unfits_weights or of_the_data or (removed_env and "id" in self.old)


def changed_keys(resolved: dict[str, Any], config: Config) -> list[Change]:
    """`resolved` has every key, so that a default which a new release has changed is noticed too."""
    return list(_differences("", _comparable(resolved), _comparable(config.model_dump(mode="json"))))


def _comparable(resolved: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = without_references(resolved)
    del values["output_dir"]  # a run folder may be moved
    values["orchestrator"]["env"] = {env.pop("name") or env["id"]: env for env in values["orchestrator"]["env"]}
    return values


def _differences(key: str, old: Any, new: Any) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        # Elsewhere, a key that only one side has came or went with a release.
        users_own = key == _ENVS or any(word.endswith("args") for word in key.split("."))
        for name in {**old, **new}:
            if users_own or (name in old and name in new):
                yield from _differences(f"{key}.{name}" if key else name, old.get(name), new.get(name))
    elif old != new:
        yield Change(key, old, new)
