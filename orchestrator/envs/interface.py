"""What an environment is to us: list the examples, run one rollout against a policy, score.

Whatever goes wrong is raised. No adapter may turn a failure into a reward.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from contracts.records import Message

Example = Mapping[str, Any]
"""`example_id`, `prompt` and `answer` where it has them, and whatever else its environment needs."""


class Examples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> Example: ...


class PromptTooLongError(Exception):
    """The prompt leaves no room in the context."""


@dataclass(frozen=True, slots=True)
class Reply:
    message: Message  # as the server's chat template and tool parser made it
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    prompt_ids: list[int]  # these three are empty in an evaluation
    completion_ids: list[int]
    logprobs: list[float]


class Policy(Protocol):
    """The model, as one rollout sees it. It records every call, and samples as the run's config says."""

    async def chat(
        self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Reply: ...


@dataclass(slots=True)
class Episode:
    messages: list[Message]
    state: Any = None  # whatever scoring needs; it never leaves the worker
    truncated: bool = False
    tool_errors: int = 0


@dataclass(frozen=True, slots=True)
class Score:
    reward: float
    components: dict[str, float] = field(default_factory=dict)


class Environment(ABC):
    reward_weights: Mapping[str, float] = {}
    """Of the components that make up the reward."""
    eval_metric: str | None = None
    """The component that evaluations report, if the reward means nothing outside its group."""

    @abstractmethod
    def examples(self, held_out: bool) -> Examples:
        """The training or the held-out examples, the same in every process. Empty if there are none."""

    @abstractmethod
    async def rollout(self, example: Example, policy: Policy) -> Episode: ...

    @abstractmethod
    def needs_group(self, example: Example) -> bool:
        """Whether `score` must see the whole group at once. Otherwise it gets each episode as it ends."""

    @abstractmethod
    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]: ...

    async def release(self, episode: Episode) -> None:  # noqa: B027
        """Free what an episode held for its scoring. Called once for each, scored or not."""

    async def close(self) -> None:  # noqa: B027
        """Free what the environment holds."""
