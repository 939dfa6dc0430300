"""Scheduling policies. `orchestrator.policy` names a file of this folder, which holds a subclass of `Policy`.

Under any policy, steps keep the exact mix and the bound: the scheduler evicts a group that no step can take any more.
"""

import difflib
import importlib
import pkgutil
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from contracts.config.scheduling import SchedulingConfig
from inflight_common.errors import ConfigError
from orchestrator.scheduling.core.journal import Place

if TYPE_CHECKING:
    from orchestrator.scheduling.core.lane import Lane


class Policy(ABC):
    """Which of a lane's scored groups a step takes. It keeps no state, since a restart would lose it."""

    def __init__(self, config: SchedulingConfig) -> None:
        self.config = config

    @property
    def places_per_quota(self) -> float:
        """Above 1, a lane opens more groups than its steps will take."""
        return 1

    def rank(self, place: Place) -> int:
        """The scored group of the lowest rank is offered first, and among equals that of the earliest place."""
        return place.version or 0

    @abstractmethod
    def may_pick(self, lane: "Lane", place: Place) -> bool:
        """Whether the step that is being built takes the group on offer. If not, it waits for another to be scored."""


def policy_names() -> list[str]:
    """The default comes first."""
    default = SchedulingConfig.model_fields["policy"].default
    return sorted((module.name for module in pkgutil.iter_modules(__path__)), key=lambda name: name != default)


def load_policy(config: SchedulingConfig) -> Policy:
    if config.policy not in (names := policy_names()):
        close = "".join(f'Did you mean "{name}"? ' for name in difflib.get_close_matches(config.policy, names, n=1))
        raise ConfigError(f"there is no scheduling policy {config.policy!r}. {close}Choose from {', '.join(names)}.")
    module = importlib.import_module(f"{__name__}.{config.policy}")
    classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    policies = [each for each in classes if issubclass(each, Policy)]
    if len(policies) != 1:
        raise ConfigError(f"{module.__file__} must define one subclass of Policy, not {len(policies)}.")
    return policies[0](config)
