"""Starts the servers that a NeMo Gym config describes, with us as its `policy_model`.

Gym's own launcher would also start Ray, and build a virtual environment for each server. Here they all run in this
worker's.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nemo_gym
from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
from omegaconf import OmegaConf

from inflight_common.errors import ConfigError
from inflight_common.host.network import free_port
from orchestrator.worker.envs.remote.servers import LocalServers

_POLICY = "policy_model"
_AGENTS = "responses_api_agents"
_KINDS = (_AGENTS, "resources_servers", "responses_api_models")


def find(path: str) -> Path:
    """As Gym looks for files: here, and then among those that ship with it."""
    shipped = Path(nemo_gym.PARENT_DIR, path)
    return shipped if shipped.exists() and not Path(path).exists() else Path(path)


class GymServers:
    def __init__(self, configs: list[str], overrides: dict[str, Any]) -> None:
        given = {
            "config_paths": [str(find(path).absolute()) for path in configs],
            _POLICY: {"responses_api_models": {"inflight_rl": {"entrypoint": "app.py"}}},
            **dict.fromkeys(("policy_base_url", "policy_api_key", "policy_model_name"), ""),
        }
        options = GlobalConfigDictParserConfig(
            initial_global_config_dict=OmegaConf.merge(given, overrides), skip_load_from_cli=True, offline=True
        )
        try:
            self._config = GlobalConfigDictParser().parse(options)
        except Exception as error:
            raise ConfigError(f"NeMo Gym refuses args.configs: {' '.join(str(error).split())[:1000]}") from None
        self._servers: dict[str, tuple[Any, ...]] = {  # each one's kind, folder and settings
            name: (kind, *next(iter(table[kind].items())))
            for name, table in self._config.items()
            for kind in _KINDS
            if OmegaConf.is_dict(table) and kind in table
        }
        self._processes = LocalServers()

    def choose_agent(self, name: str | None) -> str:
        agents = [each for each, (kind, _, _) in self._servers.items() if kind == _AGENTS]
        if name is None and len(agents) == 1:
            return str(agents[0])
        if name not in agents:
            wrong = f'the configs have no agent "{name}"' if name else "a row names no agent"
            raise ConfigError(f"{wrong}. Set args.agent to one of: {', '.join(agents) or 'none'}.")
        return str(name)

    async def start(self, agents: set[str], host: str, port: int) -> dict[str, str]:
        """Start these agents and the servers that they use. Returns every server's URL."""
        needed = {name for agent in agents for name in self._with_dependencies(agent, set())} - {_POLICY}
        for name in needed:
            self._servers[name][2].merge_with({"host": "127.0.0.1", "port": free_port()})
        self._servers[_POLICY][2].merge_with({"host": host, "port": port})
        config = OmegaConf.to_yaml(self._config)
        # Each runs in its own folder, and must still find the user's modules.
        roots = os.pathsep.join(filter(None, [os.environ.get("NEMO_GYM_EXTRA_ROOTS"), str(Path.cwd())]))
        urls = {name: f"http://127.0.0.1:{self._servers[name][2].port}" for name in needed}
        for name in needed:
            kind, package, settings = self._servers[name]
            entrypoint = find(f"{kind}/{package}/{settings.entrypoint}").absolute()
            if not entrypoint.exists():
                raise ConfigError(f"the server {name} has no {entrypoint}. Run from the folder that holds {kind}/.")
            variables = {"NEMO_GYM_CONFIG_DICT": config, "NEMO_GYM_CONFIG_PATH": name, "NEMO_GYM_EXTRA_ROOTS": roots}
            self._processes.spawn(name, urls[name], [sys.executable, str(entrypoint)], entrypoint.parent, variables)
        await self._processes.await_all()
        return urls

    def _with_dependencies(self, name: str, seen: set[str]) -> set[str]:
        kind, _, settings = self._servers[name]
        seen.add(name)
        for other in _references(OmegaConf.to_container(settings, resolve=True)):
            if other == _POLICY and kind != _AGENTS:
                raise ConfigError(
                    f"the server {name} calls {_POLICY}, as a judge perhaps, and those calls must not be trained on. "
                    "Add a model server for it to args.configs, and point it there with args.overrides."
                )
            if other not in seen:
                self._with_dependencies(other, seen)
        return seen

    def close(self) -> None:
        self._processes.close()


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.get("type") in _KINDS and "name" in value:
        yield value["name"]
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _references(inner)
