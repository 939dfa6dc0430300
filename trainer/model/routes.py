"""Router replay: checks that a model's routers can be steered, and that recorded routes fit them."""

from contracts.config import Config
from contracts.records import Group
from inflight_common.errors import ConfigError, RunError
from inflight_models.routers import Routers
from trainer.layout.paths import TokenPath
from trainer.model.policy import PolicyModel


def reach_routers(policy: PolicyModel, config: Config) -> None:
    try:
        policy.routers = policy.routers or Routers(policy.model)
    except ValueError as error:
        raise ConfigError(f"trainer.router_replay does not work on {config.model.name}: {error}. Remove it.") from None


def check_routes(policy: PolicyModel, group: Group, paths: list[TokenPath]) -> None:
    if not (routers := policy.routers):
        return
    for table in (path.experts for path in paths if path.experts is not None):
        if table.shape[1:] != routers.shape or table[:, routers.layers].max() >= routers.experts:
            raise RunError(
                f"group {group.group_id} of {group.env} was routed to experts that the model does not have: the "
                "server runs another model. Serve the one in model.name."
            )
