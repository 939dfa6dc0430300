"""`orchestrator.policy` names a file of this folder, which holds a subclass of `SchedulingPolicy`.

Under any policy, steps keep the exact mix and the bound: the scheduler evicts a group that no step can take any more.
"""

import difflib
import importlib
import pkgutil
import sys

from contracts.config.scheduling import SchedulingConfig
from inflight_common.errors import ConfigError
from orchestrator.scheduling.core import journal, lane
from orchestrator.scheduling.core.lane import SchedulingPolicy as SchedulingPolicy

# What a policy file that was written for release 0.1 imports.
Policy = SchedulingPolicy
sys.modules.update({"orchestrator.scheduling.journal": journal, "orchestrator.scheduling.lane": lane})


def policy_names() -> list[str]:
    """The default comes first."""
    default = SchedulingConfig.model_fields["policy"].default
    return sorted((module.name for module in pkgutil.iter_modules(__path__)), key=lambda name: name != default)


def scheduling_policy(config: SchedulingConfig) -> SchedulingPolicy:
    if config.policy not in (names := policy_names()):
        close = "".join(f'Did you mean "{name}"? ' for name in difflib.get_close_matches(config.policy, names, n=1))
        raise ConfigError(f"there is no scheduling policy {config.policy!r}. {close}Choose from {', '.join(names)}.")
    module = importlib.import_module(f"{__name__}.{config.policy}")
    classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    policies = [each for each in classes if issubclass(each, SchedulingPolicy)]
    if len(policies) != 1:
        raise ConfigError(f"{module.__file__} must define one subclass of SchedulingPolicy, not {len(policies)}.")
    return policies[0](config)
