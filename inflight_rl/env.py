"""What an environment of plain functions imports. It is light, and works in any worker's virtual environment."""

from orchestrator.envs.interface import LimitError
from orchestrator.envs.plain.env import Env

__all__ = ["Env", "LimitError"]
