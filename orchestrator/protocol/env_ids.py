"""What an environment's id names. The scheduler's process refuses a wrong one early, and a worker loads the rest."""

import difflib
import hashlib
import os
import re
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec, module_from_spec
from pathlib import Path

from loguru import logger

from inflight_common.errors import ConfigError
from inflight_common.user_code import search_working_folder

ENTRY_POINT_GROUP = "inflight_rl.envs"

# Not entry points, because those can't be seen from an environment's own virtual environment.
_FRAMEWORKS = {
    "harbor": "orchestrator.worker.envs.harbor.adapter:HarborEnvironment",
    "nemo-gym": "orchestrator.worker.envs.nemo_gym.adapter:load_environment",
    "openenv": "orchestrator.worker.envs.openenv.adapter:OpenEnvEnvironment",
    "python": "orchestrator.worker.envs.handed_over:load_environment",
    "verifiers-server": "orchestrator.worker.envs.verifiers.server:load_environment",
    "verifiers-v1": "orchestrator.worker.envs.verifiers.v1:load_environment",
    "verl": "orchestrator.worker.envs.verl:VerlEnvironment",
}

_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")


def installed() -> dict[str, EntryPoint]:
    ours = [EntryPoint(name, loader, ENTRY_POINT_GROUP) for name, loader in _FRAMEWORKS.items()]
    return {entry.name: entry for entry in [*ours, *entry_points(group=ENTRY_POINT_GROUP)]}


def locate(env_id: str, quiet: bool = False) -> EntryPoint:
    """Where an environment's loader is. Runs none of its code."""
    known = installed()
    if env_id in known:
        if not quiet:
            _warn_if_passed_over(env_id, known[env_id].module)
        return known[env_id]
    if env_id.lower().endswith(_DATA_SUFFIXES):
        raise ConfigError(
            f'an id names code, and {env_id} is data. Write id = "qa" and args = {{ path = "{env_id}" }}.'
        )
    search_working_folder()
    if source := _named_file(env_id):
        return EntryPoint(env_id, f"{_module_of(source)}:load_environment", ENTRY_POINT_GROUP)
    owner, _, name = env_id.rpartition("/")  # the hub names them owner/my-env
    module = name.replace("-", "_")
    if owner and any(
        entry.module == module and entry.dist and entry.dist.name == "inflight-rl" for entry in known.values()
    ):
        raise ConfigError(
            f"there is no file {env_id}.py, and the installed \"{name}\" is inflight-rl's own, not {owner}'s. "
            f'Give a file\'s path or, for the shipped environment, write id = "{name}".'
        )
    if all(part.isidentifier() for part in module.split(".")) and find_spec(module.partition(".")[0]):
        if not quiet:
            _warn_if_passed_over(env_id, module)
        return EntryPoint(env_id, f"{module}:load_environment", ENTRY_POINT_GROUP)
    close = difflib.get_close_matches(env_id, known, n=1)
    raise ConfigError(
        f'there is no environment "{env_id}". {f"Did you mean {close[0]}? " if close else ""}'
        f"Installed: {', '.join(sorted(known))}. For your own, install its package, "
        f"or put {module}.py with a load_environment function in this folder."
    )


def _named_file(env_id: str) -> Path | None:
    """The source that an id names by its path. A package's is its `__init__.py`."""
    if env_id.endswith(".py"):
        if not os.path.isfile(env_id):  # noqa: PTH113, since Path's raises for a name that is too long
            raise ConfigError(f"there is no file {Path(env_id).absolute()}. Correct the environment's id.")
        return Path(env_id).absolute()
    sources = [f"{env_id}/__init__.py", f"{env_id}.py"] if "/" in env_id else []
    return next((Path(source).absolute() for source in sources if os.path.isfile(source)), None)  # noqa: PTH113


def _module_of(source: Path) -> str:
    """A name that imports this very file: its own or, where another module has that, one inside a made-up package."""
    place = source.parent if source.name == "__init__.py" else source.with_suffix("")
    if not re.fullmatch(r"\w+", place.name):
        raise ConfigError(f"Python can't import {source}. Rename it, with only letters, digits and underscores.")
    if str(place.parent) not in sys.path:
        sys.path.append(str(place.parent))  # for the modules beside it
    if _imports(place.name, source):
        return place.name
    package = ModuleSpec(f"folder_{hashlib.sha256(bytes(place.parent)).hexdigest()[:8]}", None, is_package=True)
    package.submodule_search_locations = [str(place.parent)]
    sys.modules.setdefault(package.name, module_from_spec(package))
    return f"{package.name}.{place.name}"


def _imports(module: str, source: Path) -> bool:
    spec = find_spec(module.partition(".")[0])
    return bool(spec and spec.origin and Path(spec.origin).resolve() == source.resolve())


def _warn_if_passed_over(env_id: str, module: str) -> None:
    own = f"{env_id.rpartition('/')[2].replace('-', '_')}.py"
    if os.path.isfile(own) and not _imports(module, Path(own)):  # noqa: PTH113
        logger.warning('id = "{}" names an installed module. For the file in this folder, write "{}".', env_id, own)
