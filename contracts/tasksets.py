"""A verifiers v1 taskset, which a config names by its package alone."""

import re
import tomllib
from pathlib import Path

from inflight_common.errors import ConfigError

VERIFIERS_V1 = "verifiers>=0.4,<0.5"


def taskset_id(package: str) -> str:
    """`package` is what uv installs: a requirement, a wheel or a folder."""
    if (project := Path(package, "pyproject.toml").expanduser()).is_file():
        return str(tomllib.loads(project.read_text(encoding="utf-8"))["project"]["name"])
    if package.endswith(".whl"):
        return Path(package).name.partition("-")[0]
    if name := re.match(r"([A-Za-z0-9][\w.-]*)\s*(?:$|[\[<>=!~@])", package):
        return name[1]
    raise ConfigError(f'args.taskset = "{package}" does not say its name. Write it as "NAME @ {package}".')
