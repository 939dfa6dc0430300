"""What the orchestrator and a worker say to each other. Token data crosses only as opaque bytes."""

from typing import Any, Literal

from msgspec import Struct

from contracts.limits import Limits
from contracts.records import Rollout, Route
from orchestrator.protocol.fingerprints import Fingerprints
from orchestrator.protocol.levels import Levels

_GRACE_S = 3


class Sampling(Struct, frozen=True):
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int | None
    stop: list[str]
    chat_template_kwargs: dict[str, Any]
    separate_reasoning: bool = False


class Teacher(Struct, frozen=True):
    url: str
    key: str
    weight: float


# To the worker


class Load(Struct, kw_only=True):
    """Which environment to be, and how to run it. It comes on standard input, since it holds the key."""

    id: str
    label: str
    logs: str  # a folder
    args: dict[str, Any]
    key: str  # of the servers
    lineage: str | None  # None: the servers are someone else's, and only plain OpenAI requests go to them
    model: str
    chat_template: str | None
    max_steps: int | None
    max_seq_len: int
    max_turns: int | None
    sampling: Sampling
    eval_sampling: Sampling
    holds_out: bool
    eval_metric: str | None
    eval_examples: int | None  # how many held-out examples are used; None for all
    eval_on_training: bool = False  # evaluations take training examples instead
    rollout_timeout_s: float
    scoring_timeout_s: float
    timeout_reward: float | None
    cache_replies: bool  # so that a rollout which timed out runs again on the same ones
    scoring_retries: int
    max_concurrent_scoring: int | None
    threads: bool
    score: bool
    teacher: Teacher | None
    seed: int | None = None  # of evaluations' calls; None sends the servers none
    limits: Limits = Limits()
    fingerprint_rows: bool = False
    read_levels: bool = False
    likeliest_tokens: int = 0  # to record at each place of a reply that is trained on
    routed_experts: bool = False  # record them too
    log: str = ""  # its own file
    json_logs: bool = False
    loopback: str | None = None  # on a host that joined: the orchestrator's, which a server's loopback address means

    @property
    def patience_s(self) -> float:
        """Code that holds the loop, or a thread that nobody waits for, this long is past any use."""
        return min(self.rollout_timeout_s, self.scoring_timeout_s) + _GRACE_S


class SetRoutes(Struct, tag=True):
    routes: list[Route]  # where new calls may go
    lost: list[str]  # servers whose running calls are given up and made again elsewhere


class RunRollout(Struct, tag=True, kw_only=True):
    group_id: int
    group_size: int
    index: int
    example: int
    evaluation: bool
    step: int = 0
    server: str | None  # the one to prefer
    min_version: int
    max_version: int | None
    standby: bool = False  # it comes with no slot, and waits for one of the worker's


class LendSlot(Struct, tag=True):
    """For a rollout on standby."""


class SlotsSpare(Struct, tag=True):
    spare: bool  # no rollout waits for a slot, so only a whole group is news


class ScoreAll(Struct, tag=True):
    group_id: int


class Drop(Struct, tag=True):
    group_id: int


Command = SetRoutes | RunRollout | LendSlot | SlotsSpare | ScoreAll | Drop


# From the worker


class Loaded(Struct, tag=True):
    train_examples: int
    eval_examples: int
    eval_on_training_rows: int  # how many of those are training rows too
    fingerprints: Fingerprints | None = None
    levels: Levels | None = None


class LoadFailed(Struct, tag=True):
    message: str


class Ended(Struct, tag=True):
    group_id: int
    index: int


class SlotsReport(Struct, tag=True):
    freed: int  # slots that the worker gives back
    taken: int  # rollouts that are no longer on standby, less the slots that were lent for them
    idle_s: float = 0.0  # that the freed slots have waited for this report, together


# After a "scoring_retry" the worker goes on by itself. After "config", no rollout can work until the config changes.
FailureKind = Literal["error", "timeout", "too_long", "no_server", "scoring_retry", "config"]


class Failed(Struct, tag=True, kw_only=True):
    group_id: int
    indices: list[int]
    kind: FailureKind
    summary: str  # one line
    traceback: str = ""
    unreachable: bool = False  # a service that the environment depends on did not answer
    kept: bool = False  # only scoring failed, so `ScoreAll` can try again. A new `RunRollout` of one forgets it.
    replies_cached: bool = False  # its next `RunRollout` gets the same replies, and uses up no retry


class ScoredGroup(Struct, tag=True, kw_only=True):
    group_id: int
    example_id: int | str
    rollouts: list[Rollout]
    reward_weights: dict[str, float]
    distill_weight: float = 0.0
    answer: str | None = None
    left_out: list[str] = []  # in an evaluation: why each rollout that is missing from `rollouts` has no score
    tokens: int
    body: bytes


class ServerFailed(Struct, tag=True):
    url: str
    reason: str
    overloaded: bool


class Notice(Struct, tag=True):
    """A warning for the user."""

    message: str


class Heartbeat(Struct, tag=True):
    stuck: bool = False  # code that outlived its deadline is still running, and only a restart ends it


Report = Loaded | LoadFailed | Ended | SlotsReport | Failed | ScoredGroup | ServerFailed | Notice | Heartbeat
