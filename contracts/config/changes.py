"""How a config differs from the one that a run was started with, and which differences make it another run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from contracts.config.run import Config
from inflight_common.secrets import without_references

_OF_THE_ADAPTER = ["trainer.lora", "trainer.lora.*"]
_OF_THE_WEIGHTS = ["model.name", *_OF_THE_ADAPTER]
_OF_THE_DATA = [
    "seed",
    "orchestrator.batch_size",
    "orchestrator.batch_tokens",
    "orchestrator.rollouts_per_example",
    "orchestrator.max_staleness",
    "orchestrator.env.*.id",
    "orchestrator.env.*.args.*",
    "orchestrator.env.*.rollouts_per_example",
]
_OF_THE_CURVES = [
    "model.max_seq_len",
    "model.chat_template",
    "orchestrator.sampling.*",
    "orchestrator.eval.sampling.*",
    "orchestrator.dynamic_sampling",
    "orchestrator.rollout_timeout_s",
    "orchestrator.env.*",
    "trainer.lr",
    "trainer.algorithm.*",
]
_OF_THE_ADVANTAGES = ["*.advantage", "*.length_penalty", "*.overlong_*", "*.mask_truncated"]
_OF_SPEED_ALONE = ["*.workers", "*.threads", "*.max_inflight_rollouts", "*.max_rollouts_per_s", "*.max_concurrent_*"]
_ENVS = "orchestrator.env"


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    env: str | None = None  # the training environment whose key it is

    def __str__(self) -> str:
        if isinstance(self.old, dict | list) or isinstance(self.new, dict | list):
            return f"{self.key} was {'added' if self.old is None else 'removed' if self.new is None else 'changed'}"
        return f"{self.key} was {json.dumps(self.old)} and is now {json.dumps(self.new)}"

    @property
    def unfits_weights(self) -> bool:
        """Not even a fork can take it."""
        return self._is_among(_OF_THE_WEIGHTS)

    @property
    def is_of_adapter(self) -> bool:
        return self._is_among(_OF_THE_ADAPTER)

    @property
    def acts_in_trainer(self) -> bool:
        """Any other change acts as a batch is made, which may be some steps ahead."""
        return self.key.startswith("trainer.") and not self._is_among(_OF_THE_ADVANTAGES)

    @property
    def moves_curves(self) -> bool:
        return self._is_among(_OF_THE_CURVES) and not self._is_among(_OF_SPEED_ALONE)

    @property
    def is_harmful(self) -> bool:
        removed_env = self.key.startswith(f"{_ENVS}.") and self.new is None and isinstance(self.old, dict)
        return self.unfits_weights or self._is_among(_OF_THE_DATA) or (removed_env and "id" in self.old)

    def _is_among(self, patterns: list[str]) -> bool:
        return any(fnmatchcase(self.key, pattern) for pattern in patterns)


def changed_keys(resolved: dict[str, Any], config: Config) -> list[Change]:
    """`resolved` has every key, so that a default which a new release has changed is noticed too."""
    return changes_between(resolved, config.model_dump(mode="json"))


def changes_between(resolved: dict[str, Any], later: dict[str, Any]) -> list[Change]:
    return list(_differences("", _comparable(resolved), _comparable(later)))


def _comparable(resolved: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = without_references(resolved)
    del values["output_dir"]  # a run folder may be moved
    values["orchestrator"]["env"] = {env.pop("name") or env["id"]: env for env in values["orchestrator"]["env"]}
    return values


def _differences(key: str, old: Any, new: Any, env: str | None = None) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        # Elsewhere, a key that only one side has came or went with a release.
        users_own = key == _ENVS or any(word.endswith("args") for word in key.split("."))
        for name in {**old, **new}:
            if users_own or (name in old and name in new):
                inner = f"{key}.{name}" if key else name
                yield from _differences(inner, old.get(name), new.get(name), name if key == _ENVS else env)
    elif old != new:
        yield Change(key, old, new, env)
