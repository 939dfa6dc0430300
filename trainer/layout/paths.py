"""A group's calls as paths: the longest sequences, each with the calls that lie on it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from contracts.records import ID_BYTES, Body, Call, Candidates, Group, RoutedExperts, shared_ids
from inflight_common.errors import RunError
from inflight_models.sight import Sight

Array = NDArray[Any]

_KEY_BYTES = 8


@dataclass(frozen=True, eq=False)
class TargetCandidates:
    """A call's `Candidates`, for its targets alone."""

    counts: Array  # for each target
    ids: Array
    sampler_logprobs: Array
    exhaustive: bool


@dataclass(frozen=True, eq=False)
class ScoredTokens:
    """Tokens whose log-probabilities are wanted."""

    positions: Array  # on the path, of the token before each target
    targets: Array
    temperature: float = 1.0
    candidates: TargetCandidates | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainedCall(ScoredTokens):
    group: Group
    version: int
    end_version: int
    sampler_logprobs: Array
    teacher_logprobs: Array | None
    advantage: float
    rollout_tokens: int  # trained, over all its rollout's calls


@dataclass(frozen=True, eq=False)
class TokenPath:
    ids: bytes  # the model's input: no last token, whose output nothing needs
    calls: list[Any]  # of `ScoredTokens`
    sight: Sight | None = None
    experts: Array | None = None  # (tokens, layers, experts a token): where the server routed each token

    @cached_property
    def keys(self) -> bytes:
        """Paths share a token only if it stands for the same image, and went to the same experts."""
        ids = np.frombuffer(self.ids, np.int32)
        keys = self.sight.keys(ids) if self.sight else ids.astype(np.int64)
        return (keys if self.experts is None else keys ^ _row_hashes(self.experts)).tobytes()

    def __len__(self) -> int:
        return len(self.ids) // ID_BYTES

    @classmethod
    def of_text(cls, ids: Sequence[int]) -> "TokenPath":
        """Scores every token but the first."""
        return cls(np.array(ids[:-1], np.int32).tobytes(), [ScoredTokens(np.arange(len(ids) - 1), np.array(ids[1:]))])


def trained_tokens(group: Group, body: Body) -> Counter[int]:
    """For each rollout that has any."""
    counts: Counter[int] = Counter()
    for call in body.calls:
        if not group.rollouts[call.rollout].masked:
            counts[call.rollout] += len(_trained_offsets(call))
    return +counts


def group_paths(group: Group, body: Body, sights: Sequence[Sight | None] = (), replay: bool = False) -> list[TokenPath]:
    """`sights` are those of its calls. With `replay`, the paths hold the experts that were recorded."""
    counts, paths, tables = trained_tokens(group, body), [], body.routed_experts() if replay else []
    for index, (call, prompt) in enumerate(zip(body.calls, body.prompts(), strict=True)):
        offsets = _trained_offsets(call)
        if call.rollout not in counts or not len(offsets):
            continue
        teacher = call.teacher_logprobs
        trained = TrainedCall(
            positions=offsets + len(prompt) // ID_BYTES - 1,
            targets=np.frombuffer(call.completion_ids, np.int32)[offsets],
            temperature=call.temperature,
            candidates=_candidates(call.candidates, offsets) if call.candidates else None,
            group=group,
            version=call.version,
            end_version=call.end_version,
            sampler_logprobs=np.frombuffer(call.logprobs, np.float32)[offsets],
            teacher_logprobs=None if teacher is None else np.frombuffer(teacher, np.float32)[offsets],
            advantage=group.rollouts[call.rollout].advantage,
            rollout_tokens=counts[call.rollout],
        )
        ids = prompt + call.completion_ids[: offsets[-1] * ID_BYTES]
        experts = _experts(call.experts, tables[index])[: len(ids) // ID_BYTES] if replay and call.experts else None
        paths.append(TokenPath(ids, [trained], sights[index] if sights else None, experts))
    return _longest(paths)


def check_group(group: Group, body: Body, vocabulary: int, demonstration: bool = False) -> None:
    where = f"group {group.group_id} of {group.env}"
    if group.demonstration != demonstration:
        kind = "a demonstration" if group.demonstration else "sampled"
        raise RunError(f"{where} is {kind}, unlike its step. Give [sft] and its steps as when the batches were made.")
    for call in body.calls:
        candidates = call.candidates.ids if call.candidates else b""
        ids = np.frombuffer(call.prompt_tail + call.completion_ids + candidates, np.int32)
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise RunError(
                f"{where} holds token id {outside[0]}, and the model has {vocabulary} tokens: the server runs "
                "another model or tokenizer. Serve the one in model.name."
            )
        if call.completion_ids and not (call.shared or call.prompt_tail):
            raise RunError(f"{where} has a call with no prompt, so nothing predicts its first token.")


def in_tree_order(paths: Iterable[TokenPath]) -> list[tuple[TokenPath, int]]:
    """Depth first, each path with the number of tokens that it shares with the one before."""
    ordered = sorted(paths, key=lambda path: path.keys)
    return [
        (path, shared_ids(ordered[i - 1].keys, path.keys, _KEY_BYTES) if i else 0) for i, path in enumerate(ordered)
    ]


def _trained_offsets(call: Call) -> Array:
    if call.loss_mask is None:
        return np.arange(len(call.completion_ids) // ID_BYTES)
    return np.flatnonzero(np.frombuffer(call.loss_mask, np.uint8))


def _candidates(stored: Candidates, offsets: Array) -> TargetCandidates:
    counts = np.frombuffer(stored.counts, np.uint8)
    trained = np.repeat(np.isin(np.arange(len(counts)), offsets), counts)
    ids, logprobs = np.frombuffer(stored.ids, np.int32), np.frombuffer(stored.logprobs, np.float32)
    return TargetCandidates(counts[offsets], ids[trained], logprobs[trained], stored.exhaustive)


def _experts(stored: RoutedExperts, table: bytes) -> Array:
    return np.frombuffer(table, f"<u{stored.width}").reshape(-1, stored.layers, stored.per_token)


def _row_hashes(table: Array) -> Array:
    """A random linear map, of four bytes at a time. Two rows that differ collide once in 2^40 at worst."""
    rows = table.reshape(len(table), -1).view(np.uint8)
    words = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)]).view(np.uint32)
    hashes: Array = words @ np.random.default_rng(0).integers(-(2**63), 2**63 - 1, words.shape[1])
    return hashes


def _longest(paths: list[TokenPath]) -> list[TokenPath]:
    """Move the calls of a path that another extends onto that one."""
    kept: list[TokenPath] = []
    for path, shared in in_tree_order(paths):
        earlier = kept.pop().calls if kept and shared == len(kept[-1]) else []
        kept.append(replace(path, calls=earlier + path.calls) if earlier else path)
    return kept
