"""From a call's arguments to a config that other processes can read."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from contracts.config import Config, load_config
from inflight_common.errors import ConfigError
from inflight_common.host.network import free_port
from orchestrator.worker.envs import handed_over

Layer = str | Path | Mapping[str, Any]
Layers = Layer | Sequence[Layer]
"""A file, a dict of the same shape, or a list of those, of which later ones win."""
Envs = object
"""One environment, a list of them, or a dict by name. Each is an object, a function that builds one, an id, or a dict
of the keys of `[[orchestrator.env]]`, whose `id` may be any of those."""
DemonstrationRows = str | Path | Iterable[Mapping[str, Any]] | None
"""A file, a Hub data set's name, or rows: a list of dicts, a `datasets.Dataset` or a data frame."""


def demonstrations_path(demonstrations: DemonstrationRows, scratch: Path) -> str:
    """Rows are left in `scratch`."""
    if isinstance(demonstrations, str | Path):
        return str(demonstrations)
    rows: Any = demonstrations
    if hasattr(rows, "to_parquet"):  # whose nulls the reader knows to be Arrow's
        rows.to_parquet(path := scratch / "demonstrations.parquet")
        return str(path)
    try:
        with (path := scratch / "demonstrations.jsonl").open("wb") as file:
            file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)
    except TypeError as error:
        raise ConfigError(f"the demonstrations must be a path, or dicts of plain values: {error}.") from None
    return str(path)


def build_config(layers: Layers, envs: Envs, keys: Mapping[str, Any], scratch: Path, *, trains: bool) -> Config:
    """The environments that are objects are left in `scratch`."""
    if isinstance(keys.get("model"), str | Path):
        keys = {**keys, "model": {"name": keys["model"]}}
    given = [layers] if isinstance(layers, str | Path | Mapping) else layers
    if not isinstance(given, Sequence) or not all(isinstance(layer, str | Path | Mapping) for layer in given):
        raise ConfigError("the first argument is the config: a file or a dict. Pass environments as envs=...")
    config = load_config([*given, keys])
    values = config.as_written()
    table = values.setdefault("orchestrator", {})
    if not trains and config.orchestrator.eval and config.orchestrator.eval.env:
        table = table["eval"]
    table["env"] = [*table.get("env", []), *(_entry(name, env, scratch) for name, env in _named(envs))]
    if not config.inference.urls and "port" not in config.inference.model_fields_set:
        values.setdefault("inference", {})["port"] = free_port()  # notebooks run side by side
    return load_config(values)


def _named(envs: Envs) -> list[tuple[str | None, object]]:
    if envs is None:
        return []
    if isinstance(envs, Mapping) and "id" not in envs:
        return list(envs.items())
    listed = list(envs) if isinstance(envs, list | tuple) else [envs]
    entries = [dict(env) if isinstance(env, Mapping) else {"id": env} for env in listed]
    unnamed = [entry for entry in entries if not isinstance(entry.get("id", ""), str) and "name" not in entry]
    for number, entry in enumerate(unnamed, 1):
        entry["name"] = "env" if number == 1 else f"env_{number}"
    return [(None, entry) for entry in entries]


def _entry(name: str | None, env: object, scratch: Path) -> dict[str, Any]:
    entry = {**({"name": name} if name else {}), **(env if isinstance(env, Mapping) else {"id": env})}
    if isinstance(entry.get("id", ""), str):
        return entry
    if idle := sorted({"args", "venv"} & entry.keys()):
        raise ConfigError(f'"{entry["name"]}" is an object, so {idle[0]} has no effect. Remove it, or give an id.')
    handed_over.hand_over(scratch, str(entry["name"]), entry["id"])
    return {**entry, "id": handed_over.ID, "args": {"name": entry["name"]}}
