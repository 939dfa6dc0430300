"""Where vLLM is installed, and which build it is."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from inflight_common.errors import ConfigError

_OLDEST = (0, 32)  # the oldest release that the conformance suite has run against
_PROBE_TIMEOUT_S = 60
# Reads the metadata only: importing vLLM takes many seconds.
_PROBE = """
import importlib.metadata as m
print(*[found.version for found in m.distributions(name="vllm")][:1])
print(*{point.dist.name for point in m.entry_points(group="vllm.logits_processors")})
"""


@dataclass(frozen=True)
class Installation:
    python: str
    version: str
    on_cpu: bool  # a build for CPUs
    sampling_plugins: tuple[str, ...] = ()  # packages whose logits processors vLLM loads unasked

    def is_before(self, release: tuple[int, int]) -> bool:
        numbers = tuple(int(part) for part in self.version.split(".")[:2] if part.isdecimal())
        return numbers < release and "dev" not in self.version  # a build from a checkout may carry any number


def find_vllm(python: str | None) -> Installation | None:
    """The vLLM of that Python or virtual environment, by default our own."""
    path = Path(python or sys.executable).expanduser().absolute()  # resolving the link would leave the environment
    if path.is_dir():
        path = path / "bin" / "python"
    try:
        version, _, plugins = subprocess.run(
            [path, "-I", "-c", _PROBE], capture_output=True, text=True, check=True, timeout=_PROBE_TIMEOUT_S
        ).stdout.partition("\n")
    except (OSError, subprocess.SubprocessError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no working Python"
        raise ConfigError(
            f"inference.vllm.python: can't run {path}: {cause}. Give the virtual environment that has vLLM."
        ) from None
    if not version:
        return None
    on_cpu = "cpu" in version or sys.platform == "darwin"
    vllm = Installation(str(path), version, on_cpu, tuple(sorted(plugins.split())))
    if vllm.is_before(_OLDEST):
        raise ConfigError(f"{path} has vLLM {version}. Upgrade it to {_OLDEST[0]}.{_OLDEST[1]} or later.")
    return vllm
