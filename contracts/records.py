"""The records that travel from a worker, through the log, to the trainer.

A group has two halves. Its summary (`Group`) is small, and is all that the orchestrator reads. Its body (`Body`) holds
the tokens and transcripts, and crosses the orchestrator as opaque bytes.

These are stored: a new field needs a default, and no field is renamed or reused.
"""

import re
import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from inflight_common.images import data_url

assert sys.byteorder == "little", "token arrays are stored little-endian"

ID_BYTES = 4
IMAGE_REFERENCE = "image:"  # and its digest: this stands for an image's URL in stored messages
_QUOTED_REFERENCE = re.compile(rf'"{IMAGE_REFERENCE}([0-9a-f]{{64}})"'.encode())

Message = dict[str, Any]


def pack_ids(ids: Iterable[int]) -> bytes:
    ids = tuple(ids)
    return struct.pack(f"<{len(ids)}i", *ids)  # twice as quick as `array`


def unpack_ids(packed: bytes) -> list[int]:
    return array("i", packed).tolist()


def pack_floats(values: Iterable[float]) -> bytes:
    values = tuple(values)
    return struct.pack(f"<{len(values)}f", *values)


def unpack_floats(packed: bytes) -> list[float]:
    return array("f", packed).tolist()


class Candidates(Struct, kw_only=True):
    """For each token of a completion, the sampler's likeliest tokens at that place, likeliest first."""

    counts: bytes  # one byte for each completion id: how many of the following are its own
    ids: bytes  # int32
    logprobs: bytes  # float32
    exhaustive: bool  # top-k or top-p kept only these, and the probabilities are normalised over them

    def id_lists(self) -> list[list[int]]:
        ids = iter(unpack_ids(self.ids))
        return [list(islice(ids, count)) for count in self.counts]


class RoutedExperts(Struct, kw_only=True):
    """A row for each token that the model read in a call, which is all but the last: its experts in each layer."""

    layers: int
    per_token: int
    width: int  # bytes of an expert's id
    shared: int = 0  # the first rows are those of the call's parent
    ids: bytes

    @property
    def row_bytes(self) -> int:
        return self.layers * self.per_token * self.width


class Call(Struct, kw_only=True, omit_defaults=True):
    """One request to the model, as the server saw it.

    Its prompt is the first `shared` tokens of call `parent` (that call's prompt, then its completion), followed by
    `prompt_tail`.
    """

    rollout: int  # index in `Group.rollouts`
    parent: int | None = None  # index of an earlier call in `Body.calls`
    shared: int = 0
    prompt_tail: bytes  # int32
    completion_ids: bytes  # int32
    logprobs: bytes  # float32, one for each completion id, temperature included
    temperature: float
    version: int  # the oldest version that can have produced a token
    end_version: int  # the newest
    finish_reason: str = "stop"
    loss_mask: bytes | None = None  # one byte for each completion id, 0 where it is not trained; None trains all
    teacher_logprobs: bytes | None = None  # float32, one for each completion id
    candidates: Candidates | None = None
    images: list[str] = []  # the digest of each image in its whole prompt, in order
    experts: RoutedExperts | None = None


class Conversation(Struct, kw_only=True, omit_defaults=True):
    """Calls of one rollout, each of which was sent all that the one before it said, with the same options."""

    replies: list[int]  # which of its messages those calls wrote, in order; it ends with the last
    start: int = 0  # where it begins in the rollout's transcript
    messages: bytes | None = None  # as JSON, if the transcript doesn't hold them
    options: int | None = None  # index in `Body.options`


class Body(Struct, kw_only=True, omit_defaults=True):
    calls: list[Call]
    transcripts: list[bytes]  # for each rollout, its messages as JSON
    # For each rollout; it has none if a call continued a text. None where an earlier release stored the group.
    conversations: list[list[Conversation]] | None = None
    options: list[bytes] = []  # JSON objects of the `tools` and `chat_template_kwargs` that calls had, each once
    images: dict[str, bytes] = {}  # PNG or JPEG, by its SHA-256

    def prompts(self) -> list[bytes]:
        """Each call's whole prompt, as packed ids."""
        prompts: list[bytes] = []
        for call in self.calls:
            earlier = b"" if call.parent is None else prompts[call.parent] + self.calls[call.parent].completion_ids
            prompts.append(earlier[: call.shared * ID_BYTES] + call.prompt_tail)
        return prompts

    def routed_experts(self) -> list[bytes]:
        """Each call's whole table, which is empty if it has none."""
        tables: list[bytes] = []
        for call in self.calls:
            own, earlier = call.experts, b"" if call.parent is None else tables[call.parent]
            tables.append(earlier[: own.shared * own.row_bytes] + own.ids if own else b"")
        return tables

    def messages(self, rollout: int) -> list[Message]:
        return self.decode_messages(self.transcripts[rollout])

    def decode_messages(self, stored: bytes) -> list[Message]:
        """With their images back in place."""

        def url(reference: re.Match[bytes]) -> bytes:
            content = self.images.get(reference[1].decode())
            return msgspec.json.encode(data_url(content)) if content else reference[0]

        return msgspec.json.decode(_QUOTED_REFERENCE.sub(url, stored) if self.images else stored, type=list[Message])


def link_calls(calls: Sequence[Call]) -> list[Call]:
    """Store each prompt as what it adds to an earlier call. `calls` hold whole prompts, in rollout order."""
    linked: list[Call] = []
    first_calls: dict[int, int] = {}
    for index, call in enumerate(calls):
        # A turn usually extends the turn before it; a rollout's first turn repeats another rollout's.
        candidates = [index - 1, first_calls.get(call.rollout, 0), 0] if index else []
        first_calls.setdefault(call.rollout, index)
        parent, shared = None, 0
        for earlier in dict.fromkeys(candidates):
            common = shared_ids(calls[earlier].prompt_tail + calls[earlier].completion_ids, call.prompt_tail)
            if common > shared:
                parent, shared = earlier, common
        tail = call.prompt_tail[shared * ID_BYTES :]
        experts = _beyond(call.experts, None if parent is None else calls[parent].experts)
        linked.append(msgspec.structs.replace(call, parent=parent, shared=shared, prompt_tail=tail, experts=experts))
    return linked


def _beyond(own: RoutedExperts | None, parents: RoutedExperts | None) -> RoutedExperts | None:
    if not (own and parents):
        return own
    shared = shared_ids(parents.ids, own.ids, own.row_bytes)
    return msgspec.structs.replace(own, shared=shared, ids=own.ids[shared * own.row_bytes :])


def shared_ids(first: bytes, second: bytes, size: int = ID_BYTES) -> int:
    """How many leading ids, of `size` bytes each, two packed sequences have in common."""
    low, high = 0, min(len(first), len(second)) // size
    if first[: high * size] == second[: high * size]:
        return high
    while low < high:  # bisecting on slices keeps the comparing in C
        middle = (low + high + 1) // 2
        if first[low * size : middle * size] == second[low * size : middle * size]:
            low = middle
        else:
            high = middle - 1
    return low


class Rollout(Struct, kw_only=True):
    """The summary of one scored episode or, if that has roles, of one of its players."""

    reward: float
    components: dict[str, float] = {}  # every named reward and metric, unweighted
    advantage: float = 0.0  # set when the group enters a batch
    masked: bool = False  # leaves the loss and its normaliser; set with the advantage
    start_version: int
    end_version: int
    calls: int = 1
    prompt_tokens: int = 0  # summed over its calls
    completion_tokens: int = 0
    truncated: bool = False
    timed_out: bool = False  # its reward is the penalty for that, and not a score
    tool_errors: int = 0
    started_at: float = 0.0  # seconds since the epoch, on its worker's host
    duration_s: float = 0.0
    generation_s: float = 0.0  # the part of `duration_s` spent waiting for servers
    role: str | None = None  # advantages are taken within a role
    episode: int | None = None  # the same for the players of one episode; None where an earlier release stored it


class Group(Struct, kw_only=True):
    """The summary of one example's rollouts."""

    group_id: int
    env: str
    example_id: int | str
    lineage: str
    version: int  # the version being served when it opened
    rollouts: list[Rollout]
    reward_weights: dict[str, float] = {}  # of the components that make up the reward
    distill_weight: float = 0.0  # of log teacher - log student, added to each token's advantage
    tokens: int = 0  # prompt and completion tokens, shared prefixes counted once
    answer: str | None = None  # the example's reference answer, for reading: cut short if long, and JSON if not text
    demonstration: bool = False  # one conversation that was given, not sampled: its reward and log-probabilities are 0
    level: float | None = None  # the example's difficulty, in a run with a curriculum


class EncodedGroup(Struct):
    group: Group
    body: bytes  # a `Body` as msgpack

    def decode_body(self) -> Body:
        return msgspec.msgpack.decode(self.body, type=Body)


class Route(Struct, frozen=True):
    """A server that calls may go to."""

    url: str  # http://host:port/v1
    model: str  # the name to ask it for
    version: int  # it serves this version or a newer one
    newest: int  # and none newer than this, which differs while it loads
    copies: int = 1  # of the model behind this address, under data parallelism

    def serves(self, min_version: int, max_version: int | None) -> bool:
        return self.version >= min_version and (max_version is None or self.newest <= max_version)


def weights_label(lineage: str, version: int) -> str:
    """What a server is told to call the weights it has loaded."""
    return f"{lineage}-{version}"


def label_version(label: str, lineage: str) -> int | None:
    """The version behind a server's label, or None if those are not this lineage's weights."""
    owner, _, version = label.rpartition("-")
    return int(version) if owner == lineage and version.isdecimal() else None
