"""From files, mappings and a command line to a `Config`, or to an error that names the fix."""

import argparse
import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from contracts.config.reading.command_line import command_line_layers
from contracts.config.reading.layers import MOST_FILE_BYTES, Layer, Merged, file_layer
from contracts.config.reading.references import conceal_secrets
from contracts.config.reading.validation import validate
from contracts.config.run import Config
from contracts.config.schema import field_at
from inflight_common.errors import ConfigError
from inflight_common.secrets import redact
from inflight_common.text import printable

Source = Path | str | Mapping[str, Any]
_HELP = (
    "CONFIG is a TOML file; `rl init` writes one. Of several, later ones win, and `@ FILE` or `--trainer @ FILE` work "
    "too. Any key can be overridden, as in --orchestrator.batch_size 64 or --orchestrator.env.0.weight 2."
)


def parse_config_arguments(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None = None
) -> tuple[Config, argparse.Namespace]:
    """Parse `CONFIG ... [--key value ...]`, beside the flags that `parser` already has."""
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    usage = parser.format_usage()
    parser.usage = usage.removeprefix("usage: ").replace(" [-h]", " CONFIG ... [--key value ...] [-h]", 1).rstrip()
    parser.epilog, parser.allow_abbrev = _HELP, False
    arguments, words = parser.parse_known_args(argv)
    if not words:
        which = "rl.toml" if Path("rl.toml").is_file() else "CONFIG. `rl init` writes one"
        raise ConfigError(f"name a config, as in: {parser.prog} {which}")
    own_flags = [word for word in usage.translate(str.maketrans("[]", "  ")).split() if word.startswith("--")]
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        is_key = field_at(flag[2:].replace("-", "_").split(".")[:1])
        if not is_key and (close := difflib.get_close_matches(flag[:100], own_flags, n=1, cutoff=0.8)):
            raise ConfigError(f"{parser.prog} has no flag {flag}. Did you mean {close[0]}?")
    return load_config([], words), arguments


def load_config(sources: Source | Sequence[Source], overrides: Sequence[str] = ()) -> Config:
    """Merge files and mappings, later ones winning, and then the words of a command line: `["--trainer.lr", "1e-5"]`.

    A mapping's own keys may be dotted. Secrets move into this process's environment, and the config refers to them.
    """
    try:
        merged = Merged()
        for source in [sources] if isinstance(sources, Path | str | Mapping) else sources:
            for layer in _layers(source):
                merged.add(layer)
        for layer in command_line_layers(overrides):
            merged.add(layer)
        conceal_secrets(merged)
        config = validate(Config, merged.values, merged.place)
    except ConfigError as error:
        raise ConfigError(printable(redact(str(error)))) from None
    if len(config.as_json()) > MOST_FILE_BYTES:  # as the run's other processes will read it
        raise ConfigError(f"the config is over {MOST_FILE_BYTES >> 20} MiB. Keep data in a file that it names.")
    return config


def _layers(source: Source) -> list[Layer]:
    if not isinstance(source, Mapping):
        return [file_layer(Path(source))]
    return [Layer("in the given settings", tuple(str(key).split(".")), value) for key, value in source.items()]


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"inflight-rl {version('inflight-rl')}")
        parser.exit()
