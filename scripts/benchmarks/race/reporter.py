"""How TRL's arms tell the race of their progress: a JSON line on the standard output."""

import json
import time
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class Reporter(TrainerCallback):
    """Judges the model with the clock stopped."""

    def __init__(self, judge: Callable[[Any], float], every_steps: int = 1) -> None:
        self._judge, self._every_steps, self._judging_s = judge, every_steps, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step % self._every_steps == 0:
            ended = time.time()
            print(json.dumps({"time": ended - self._judging_s, "reward": self._judge(parts["model"])}), flush=True)
            self._judging_s += time.time() - ended
