"""Finds and downloads the wheels that a host with no network lacks."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from testkit import ROOT

# pip installs the checkout with hatchling and editables. The rest run the recipe and the tests.
TOOLS = ["pip", "hatchling", "editables", "gymnasium", "pytest", "pytest-timeout", "pytest-xdist"]
# The checks run without these. The first choice with which the wheels fit is taken.
_DATA = ["verifiers", "datasets", "pyarrow"]
OMISSIONS = [[], ["plotly"], _DATA, [*_DATA, "plotly"]]
_GLIBC_MINOR = 28  # the oldest that torch runs on
_PACKAGE = re.compile(r"([A-Za-z0-9][\w.-]*)(?:(?:==|\s+)(\d[\w.!]*)(?:\+\S+)?(?:\s.*)?|\s+@\s.*)?")
_NO_PACKAGE = re.compile(r"|[#-].*|\[notice\].*|Package\s+Version.*|Using Python .*")

Packages = dict[str, str | None]  # None: any version will do


def read_packages(text: str) -> Packages:
    """From the output of `pip list` or `pip freeze`, or from bare names, one a line."""
    packages: Packages = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if _NO_PACKAGE.fullmatch(line):
            continue
        if not (found := _PACKAGE.fullmatch(line)):
            raise ValueError(f"line {number}, {line[:60]!r}, names no package. Give the output of `pip list`.")
        packages[canonicalize_name(found[1])] = found[2]
    return packages


def lacking(needed: Packages, host: Packages) -> Packages:
    return {name: version for name, version in needed.items() if name not in host or host[name] not in (None, version)}


def resolve(requirements: list[str], host: Packages, python: str, machine: str, scratch: Path) -> Packages:
    """uv keeps the versions that it finds in its output file wherever it can. torch is too large to replace."""
    wanted, pinned = scratch / "wanted.in", scratch / "pinned.txt"
    wanted.write_text("\n".join([*requirements, f"torch=={host['torch']}"]))
    pinned.write_text("\n".join(f"{name}=={version}" for name, version in host.items() if version))
    target = ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_{_GLIBC_MINOR}"]
    _uv("pip", "compile", wanted, "-o", pinned, "--quiet", "--no-annotate", "--only-binary", ":all:", *target)
    return read_packages(pinned.read_text())


def download(packages: Packages, python: str, machine: str, folder: Path) -> list[Path]:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, _GLIBC_MINOR + 1))]
    target = ["--python-version", python, *(f"--platform={tag}_{machine}" for tag in tags)]
    pins = {f"{name}=={version}" for name, version in packages.items()}
    if new := sorted(pins - _wheels(folder).keys()):
        _uv("tool", "run", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:", "-d", folder, *target, *new)
    return [path for pin, path in _wheels(folder).items() if pin in pins]


def gather(host: Packages, python: str, machine: str, limit_mib: float, scratch: Path) -> tuple[list[Path], list[str]]:
    """The wheels, and the dependencies that were left out."""
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for left_out in OMISSIONS:
        requirements = [each for each in ours if Requirement(each).name not in left_out]
        needed = resolve([*requirements, *TOOLS], host, python, machine, scratch)
        # The host's torch came with the CUDA libraries of its own build.
        packages = {n: v for n, v in lacking(needed, host).items() if not n.startswith(("nvidia-", "cuda-", "triton"))}
        wheels = download(packages, python, machine, scratch)
        if size_mib(wheels) <= limit_mib:
            return wheels, [name for name in left_out if name not in host]
    largest = ", ".join(f"{each.name} ({size_mib([each]):.0f})" for each in sorted(wheels, key=os.path.getsize)[:-4:-1])
    sys.exit(f"the fewest wheels take {size_mib(wheels):.0f} MiB. Raise --limit-mib. The largest, in MiB: {largest}.")


def _wheels(folder: Path) -> dict[str, Path]:
    return {"{}=={}".format(*parse_wheel_filename(path.name)): path for path in folder.glob("*.whl")}


def size_mib(wheels: list[Path]) -> float:
    return sum(map(os.path.getsize, wheels)) / 2**20


def _uv(*words: str | Path) -> None:
    uv = os.environ.get("UV") or shutil.which("uv") or sys.exit("uv is missing. Start this script with ./run.")
    if subprocess.call([uv, *words], cwd=ROOT, stdout=subprocess.DEVNULL):
        sys.exit("can't gather the wheels for that host. The reason is above.")
