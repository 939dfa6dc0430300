"""What an environment imports. It is light, and works in any worker's virtual environment."""

from inflight_common.images import image
from orchestrator.worker.envs.interface import Environment, Episode, LimitError, Policy, Score
from orchestrator.worker.envs.plain.by_level import ByLevel
from orchestrator.worker.envs.plain.env import Env

__all__ = ["ByLevel", "Env", "Environment", "Episode", "LimitError", "Policy", "Score", "image"]
