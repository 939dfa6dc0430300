"""A package with a working environment, its test and a config that trains on it."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path
from string import Template

from inflight_common.errors import ConfigError
from orchestrator.protocol import env_ids

_TEMPLATES = Path(__file__).parent / "template"


def write_package(folder: Path) -> Path:
    """Returns the environment's file."""
    name, module = folder.name, folder.name.replace("-", "_")
    _check_name(name, module)
    files = {
        "pyproject.toml": "pyproject.toml",
        "config.toml": "config.toml",
        "environment.py": f"{module}/__init__.py",
        "test.py": f"tests/test_{module}.py",
    }
    try:
        folder.mkdir(parents=True)
        for template, path in files.items():
            text = Template((_TEMPLATES / f"{template}.in").read_text()).substitute(name=name, module=module)
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
    except OSError as error:
        raise ConfigError(f"can't make {folder}: {error.strerror}. Choose another name or place.") from None
    return folder / files["environment.py"]


def _check_name(name: str, module: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or keyword.iskeyword(module):
        raise ConfigError(f"{name!r} can't name a package. Use small letters, digits and dashes, as in my-task.")
    taken = find_spec(module)
    if name in env_ids.installed() or module == "tests" or (taken and taken.origin):
        raise ConfigError(f'"{name}" is taken by an installed environment or module. Choose another name.')
