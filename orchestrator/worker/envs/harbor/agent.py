"""One of Harbor's agents, and how it is pointed at a rollout's endpoint."""

import socket
from typing import Any

from inflight_common.errors import ConfigError
from inflight_common.user_code import search_working_folder
from orchestrator.worker.envs.agents.gateway import LOOPBACK
from orchestrator.worker.envs.interface import Endpoint

OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}  # litellm would fetch a list of prices
_KEY_VARIABLE = "INFLIGHT_ROLLOUT_KEY"
_OURS = {"base_url", "model_api_key_name"}
_MESSAGES = "anthropic_messages"
_UNROUTED = "192.0.2.1", 9  # reserved for documentation. Nothing is sent to it: it only makes the kernel choose a route


class Agent:
    def __init__(self, given: str | dict[str, Any]) -> None:
        from harbor.agents.factory import AgentFactory
        from harbor.models.trial.config import AgentConfig

        fields = {"import_path" if ":" in given else "name": given} if isinstance(given, str) else given
        if taken := sorted(_OURS & fields.keys()):
            raise ConfigError(f"args.agent.{taken[0]} is set for each rollout. Remove it.")
        search_working_folder()
        try:
            self._config = AgentConfig.model_validate(fields, extra="forbid")
            self._kind = AgentFactory.get_agent_class_from_config(self._config)
        except (ValueError, ImportError) as error:
            raise ConfigError(f"args.agent is not valid: {' '.join(str(error).split())}") from None
        if self._kind.MODEL_CONNECTION and not self._kind.capabilities.base_url:
            raise ConfigError(f"the agent {self._kind.name()} can use only its maker's models. Choose another.")

    def default_listen(self) -> str:
        """An agent that is installed in its container can't reach this host's loopback."""
        from harbor.agents.installed.base import BaseInstalledAgent

        if not issubclass(self._kind, BaseInstalledAgent):
            return LOOPBACK
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            try:
                probe.connect(_UNROUTED)
            except OSError:
                raise ConfigError('this host has no default route. Set listen = "HOST:0" in args.') from None
            return f"{probe.getsockname()[0]}:0"

    def config(self, endpoint: Endpoint) -> Any:
        own, connection = self._config, self._kind.MODEL_CONNECTION
        changes: dict[str, Any] = {"env": {**OFFLINE, **endpoint.variables, _KEY_VARIABLE: endpoint.api_key, **own.env}}
        formats = [own.model_api_format] if own.model_api_format else connection and connection.supported_api_formats
        provider = "anthropic" if formats and list(formats) == [_MESSAGES] else "openai"
        if connection:
            base_url = endpoint.anthropic_base_url if provider == "anthropic" else endpoint.base_url
            changes |= {"base_url": base_url, "model_api_key_name": _KEY_VARIABLE}
        return own.model_copy(update=changes | {"model_name": own.model_name or f"{provider}/policy"}, deep=True)
