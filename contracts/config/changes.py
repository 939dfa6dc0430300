"""How a config differs from the one that a run was started with, and which differences make it another run."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from contracts.config.run import Config
from contracts.config.schema import holds, value_at
from inflight_common.secrets import MOVED_PREFIX, without_references
from inflight_common.text import Key, map_strings

_LORA_KEYS = ["trainer.lora", "trainer.lora.*"]
_WEIGHT_KEYS = ["model.name", "model.image_options*", "trainer.train_vision", *_LORA_KEYS]
_DATA_KEYS = [
    "seed",
    "orchestrator.batch_size",
    "orchestrator.batch_tokens",
    "orchestrator.rollouts_per_example",
    "orchestrator.max_staleness",
    "orchestrator.env.*.id",
    "orchestrator.env.*.args.*",
    "orchestrator.env.*.rollouts_per_example",
]
_CURVE_KEYS = [
    "model.max_seq_len",
    "model.chat_template",
    "orchestrator.sampling.*",
    "orchestrator.eval.sampling.*",
    "orchestrator.dynamic_sampling",
    "orchestrator.curriculum*",
    "orchestrator.rollout_timeout_s",
    "orchestrator.env.*",
    "sft.lr",
    "sft.batch_size",
    "trainer.lr",
    "trainer.algorithm.*",
]
_ADVANTAGE_KEYS = ["*.advantage", "*.advantage_args.*", "*.length_penalty", "*.overlong_*", "*.mask_truncated"]
_SPEED_KEYS = [
    "*.workers",
    "*.joined_only",
    "*.threads",
    "*.max_inflight_rollouts",
    "*.max_rollouts_per_s",
    "*.max_concurrent_*",
]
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
        return self._matches(_WEIGHT_KEYS)

    @property
    def is_of_adapter(self) -> bool:
        return self._matches(_LORA_KEYS)

    @property
    def acts_in_trainer(self) -> bool:
        """Any other change acts as a batch is made, which may be some steps ahead."""
        return self.key.startswith(("trainer.", "sft.")) and not self._matches(_ADVANTAGE_KEYS)

    @property
    def moves_curves(self) -> bool:
        return self._matches(_CURVE_KEYS) and not self._matches(_SPEED_KEYS)

    @property
    def is_harmful(self) -> bool:
        removed_env = self.key.startswith(f"{_ENVS}.") and self.new is None and isinstance(self.old, dict)
        return self.unfits_weights or self._matches(_DATA_KEYS) or (removed_env and "id" in self.old)

    def _matches(self, patterns: list[str]) -> bool:
        return any(fnmatchcase(self.key, pattern) for pattern in patterns)


def changed_keys(resolved: dict[str, Any], config: Config) -> list[Change]:
    """`resolved` has every key, so that a default which a new release has changed is noticed too."""
    return changes_between(resolved, config.model_dump(mode="json"))


def changes_between(resolved: dict[str, Any], later: dict[str, Any]) -> list[Change]:
    old, new = _comparable(resolved), _comparable(later)
    old = map_strings(old, lambda text, key: _as_spelled_out(text, key, new))
    return list(_differences("", without_references(old), without_references(new)))


def _as_spelled_out(saved: str, key: Key, later: dict[str, Any]) -> str:
    """Earlier runs saved a reference for any text that looked like a secret. The text itself is no change."""
    around = re.split(rf"(?<!\$)\$\{{{MOVED_PREFIX}\w*\}}", saved)
    if len(around) > 1 and holds(later, key) and isinstance(text := value_at(later, key), str):
        pattern = ".+".join(map(re.escape, without_references(around)))
        return text if re.fullmatch(pattern, without_references(text), re.DOTALL) else saved
    return saved


def _comparable(resolved: dict[str, Any]) -> dict[str, Any]:
    values = deepcopy(resolved)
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
