"""An evaluation that writes demonstrations. It runs training examples, since a model will be trained on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from contracts.config import Config
from contracts.config.orchestrator import EvalConfig
from inflight_common.errors import ConfigError
from inflight_rl.data.demonstrations import Demonstrations, check_request, write_demonstrations

if TYPE_CHECKING:  # the API's caller imports this, and needs none of the orchestrator
    from orchestrator.scheduling.evaluation.round import EvalRound


@dataclass(frozen=True)
class Demonstrating:
    path: Path
    min_reward: float | None  # None: the config's `pass_reward`
    examples: int | None  # the first N of each environment; None for all

    def configured(self, config: Config, transcripts: Path) -> Config:
        """Evaluates the trained environments. So one that splits its own rows holds some out even if `config` has no
        evaluation, as it will in the run that learns from the file."""
        if not config.orchestrator.env:
            raise ConfigError("demonstrations come from training examples. Add an [[orchestrator.env]] table.")
        if self.path.resolve() == transcripts.resolve():
            raise ConfigError(f"{self.path} is named for both demonstrations and transcripts. Name two files.")
        settings = (config.orchestrator.eval or EvalConfig()).model_copy(
            update={"env": [], "num_examples": self.examples}
        )
        return config.model_copy(update={"orchestrator": config.orchestrator.model_copy(update={"eval": settings})})

    def write(self, evaluation: "EvalRound") -> Demonstrations:
        min_reward = evaluation.config.pass_reward if self.min_reward is None else self.min_reward
        timed_out, failed = evaluation.unscored()
        return write_demonstrations(
            evaluation.groups, self.path, min_reward, {"timed_out": timed_out, "failed": failed}
        )


def demonstrating(path: str | Path | None, min_reward: float | None, examples: int | None) -> Demonstrating | None:
    """What the flags of `rl eval`, or the arguments of `evaluate`, ask for."""
    if path is None:
        if min_reward is not None or examples is not None:
            raise ConfigError(
                "--min-reward and --examples choose demonstrations. Add --demonstrations FILE, "
                "or for fewer held-out examples, set orchestrator.eval.num_examples."
            )
        return None
    if examples is not None and (not isinstance(examples, int) or examples < 1):
        raise ConfigError(f"the number of examples is {examples!r}. Give 1 or more, or leave it out for all.")
    check_request(Path(path), min_reward)
    return Demonstrating(Path(path), min_reward, examples)
