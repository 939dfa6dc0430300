"""What an environment is to us: list the examples, run one rollout against a policy, score.

Whatever goes wrong is raised. No adapter may turn a failure into a reward.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Protocol

from contracts.records import Call, Message
from orchestrator.protocol.messages import Sampling
from orchestrator.worker.envs.thinking import Parts

Example = Mapping[str, Any]
"""`example_id`, `prompt` and `answer` where it has them, and whatever else its environment needs."""


class Examples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> Example: ...


class LimitError(Exception):
    """A call was not made, for want of room. Return the episode so far: it is scored, as truncated."""


class PromptTooLongError(LimitError):
    """The prompt leaves no room in the context."""


class TurnLimitError(LimitError):
    """The rollout has made `max_turns` calls."""


class DeadlineError(Exception):
    """A rollout or its scoring ran out of time. Not a `TimeoutError`, which users' code raises for its own reasons."""

    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message)
        self.where = where


@dataclass(frozen=True, slots=True)
class RunFacts:
    model: str  # a hub name or a folder
    chat_template: str | None  # a file that replaces the model's
    max_seq_len: int
    max_steps: int | None
    scored: bool  # whether anything will be


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where an OpenAI or Anthropic client reaches one rollout's policy."""

    base_url: str
    api_key: str = field(repr=False)
    model: str

    @property
    def anthropic_base_url(self) -> str:
        return self.base_url.removesuffix("/v1")

    @property
    def variables(self) -> dict[str, str]:
        return {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.base_url),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), self.anthropic_base_url),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.api_key),
            **dict.fromkeys(("OPENAI_MODEL", "ANTHROPIC_MODEL"), self.model),
        }


@dataclass(frozen=True, slots=True)
class Reply:
    message: Message  # to add to the history
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    prompt_ids: list[int]  # these three are empty in an evaluation
    completion_ids: list[int]
    logprobs: list[float]
    parts: Parts
    prefill: str = ""  # the start of it that the caller wrote
    dropped_stop: str = ""  # the caller's own stop string, if that ended it

    @property
    def text(self) -> str:
        """The message's text, which by default holds finished thinking between its tags."""
        return self.message.get("content") or ""

    @property
    def content(self) -> str:
        """The answer, without thinking. Empty if the reply ended inside its thinking."""
        return self.parts.content

    @property
    def reasoning(self) -> str:
        return self.parts.reasoning or ""

    def as_served(self, with_stop: bool = False) -> Message:
        """The message as an OpenAI client expects it: without the prefill, and with its stop string only if asked."""
        text = self.text.removeprefix(self.prefill) + (self.dropped_stop if with_stop else "")
        return self.message if text == self.text else {**self.message, "content": text}


class Policy(Protocol):
    """The model, as one rollout sees it. It records every call, and samples as the run's config says."""

    model: str
    sampling: Sampling
    max_turns: int | None
    group_id: int
    group_size: int
    index: int  # in its group
    evaluation: bool
    step: int  # that it is planned for; in an evaluation, the one whose weights are evaluated
    version: int  # the oldest that may answer it

    @property
    def calls(self) -> Sequence[Call]:
        """Those answered so far, with whole prompts."""

    @property
    def last_reply(self) -> Reply | None:
        """That of the call that was answered last."""

    @property
    def transcript(self) -> list[Message]:
        """The messages of all its calls so far, and then those of each of its trained roles."""

    @property
    def cut_short(self) -> bool:
        """Whether a call has raised a `LimitError`."""

    async def chat(
        self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Reply: ...

    async def complete(self, prompt: str | Sequence[int], *, stop: Sequence[str] = ()) -> Reply:
        """Continue a text or token ids, with no chat template."""

    async def endpoint(self) -> Endpoint:
        """Its key dies with the rollout."""

    async def count_tokens(self, messages: Sequence[Message], *, tools: Sequence[Mapping[str, Any]] = ()) -> int | None:
        """Of the prompt that `chat` would send, or None if the server does not say. It is no call."""

    def role(
        self, name: str, *, trained: bool = True, url: str | None = None, model: str | None = None, api_key: str = ""
    ) -> "Policy":
        """The handle whose calls belong to that role. "solver#1" and "solver#2" are two players of one role.

        With a `url`, that endpoint plays it, and it is not trained. A name's first use settles who plays it.
        """

    def rename(self, name: str | None) -> None:
        """For a player whose role is known only once it has played. With None, its calls are not trained on."""

    @property
    def players(self) -> Mapping[str, "Policy"]:
        """Those that have made calls to train on, by name. That of calls outside any role is empty."""


def met_limit(policy: Policy) -> bool:
    """Whether a call was refused for want of room, or the last reply was cut off."""
    return policy.cut_short or (policy.last_reply is not None and policy.last_reply.finish_reason == "length")


@dataclass(slots=True)
class Episode:
    messages: list[Message]
    state: Any = None  # whatever scoring needs; it never leaves the worker
    truncated: bool = False
    tool_errors: int = 0
    notes: list[str] = field(default_factory=list)  # judges' replies, which are kept in the run folder
    loss_masks: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by call, in the order they were answered
    truncated_players: Set[str] = frozenset()  # `truncated` holds for all of them


@dataclass(frozen=True, slots=True)
class Score:
    reward: float
    components: dict[str, float] = field(default_factory=dict)


RoleScores = Mapping[str, Score]
"""In place of one score for the episode: one for each name in `Policy.players`."""


class Environment(ABC):
    reward_weights: Mapping[str, float] = {}
    """Of the components that make up the reward."""
    eval_metric: str | None = None
    """The component that evaluations report, if the reward means nothing outside its group."""
    needs_token_ids = False
    """Whether replies must have their ids and log-probabilities in an evaluation too."""

    def configure(self, run: RunFacts) -> None:  # noqa: B027
        """Called once in a worker, just after loading."""

    @abstractmethod
    def examples(self, held_out: bool) -> Examples:
        """The training or the held-out examples, the same in every process. Empty if there are none."""

    async def start(self) -> None:  # noqa: B027
        """Called once on the worker's event loop, before any rollout."""

    @abstractmethod
    async def rollout(self, example: Example, policy: Policy) -> Episode: ...

    def needs_group(self, example: Example) -> bool:
        """Whether `score` must see the whole group at once. Otherwise it gets each episode as it ends."""
        return False

    @abstractmethod
    async def score(self, example: Example, episodes: Sequence[Episode]) -> Sequence[Score | RoleScores]: ...

    def weights_of(self, example: Example) -> Mapping[str, float]:
        """For an environment whose `reward_weights` differ between examples."""
        return self.reward_weights

    async def release(self, episode: Episode) -> None:  # noqa: B027
        """Free what an episode held for its scoring. Called once for each that `rollout` returned."""

    async def close(self) -> None:  # noqa: B027
        """Free what the environment holds."""
