"""Log-probabilities from hidden states, a chunk of rows at a time, so that memory never holds rows x vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from trainer.layout.tree import Tree

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
_NO_CANDIDATE = -1e30  # finite, so that 0 times it is 0


@dataclass(frozen=True)
class _LogitsChunk:
    rows: slice
    targets: Tensor  # which of the tree's targets, and after those of its candidates
    places: Tensor  # of each of them, in the flattened logits
    temperatures: Tensor | None


def score(hidden: Tensor, model: Any, tree: Tree, chunk_logits: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each target: its log-probability, the entropy of the whole vocabulary, and its line of the candidates' table.

    `hidden` has a row for each token. Where the sampler kept only the candidates, they share all of the probability.
    """
    head, device = model.get_output_embeddings(), hidden.device
    rows = hidden.index_select(0, torch.as_tensor(tree.row_tokens, device=device))
    chunks = list(_chunks(tree, head.weight.shape[0], chunk_logits, device))
    sizes = [len(tree.targets), len(tree.candidates)]
    scored, entropy = _Head.apply(rows, head.weight, head.bias, chunks, sum(sizes), _LogitTransform.of(model.config))
    logprobs, listed = scored.split(sizes)
    candidates = candidate_table(tree, listed)
    if tree.candidate_width:
        narrowed = tree.each_target(bool(call.candidates and call.candidates.exhaustive) for call in tree.calls)
        kept = candidates.logsumexp(-1) * torch.as_tensor(narrowed, device=device)
        logprobs, candidates = logprobs - kept, candidates - kept[:, None]
    return logprobs, entropy.index_select(0, torch.as_tensor(tree.target_rows, device=device)), candidates


def candidate_table(tree: Tree, logprobs: Tensor) -> Tensor:
    """From one for each candidate, to a line for each target. A short line is filled up with a probability of 0."""
    table = logprobs.new_full((len(tree.targets), tree.candidate_width), _NO_CANDIDATE)
    places = tree.candidate_lines * tree.candidate_width + tree.candidate_columns
    return table.flatten().index_copy(0, torch.as_tensor(places, device=table.device), logprobs).view_as(table)


def _chunks(tree: Tree, vocabulary: int, chunk_logits: int, device: torch.device) -> Iterator[_LogitsChunk]:
    size = max(chunk_logits // vocabulary, 1)
    ids = np.concatenate([tree.targets, tree.candidates])
    id_rows = np.concatenate([tree.target_rows, tree.target_rows[tree.candidate_lines]])
    for start in range(0, len(tree.row_tokens), size):
        rows = slice(start, start + size)
        targets = np.flatnonzero((id_rows >= rows.start) & (id_rows < rows.stop))
        places = (id_rows[targets] - start) * vocabulary + ids[targets]
        temperatures = tree.row_temperatures[rows, None]
        yield _LogitsChunk(
            rows,
            torch.as_tensor(targets, device=device),
            torch.as_tensor(places, device=device),
            None if (temperatures == 1).all() else torch.as_tensor(temperatures, device=device),
        )


@dataclass(frozen=True)
class _LogitTransform:
    """What some models do to their logits. The start-up check refuses a model that does anything else."""

    scale: float
    softcap: float | None

    @classmethod
    def of(cls, config: Any) -> "_LogitTransform":
        def setting(name: str) -> Any:
            return getattr(config.get_text_config(), name, None)

        scale = (setting("logit_scale") or 1) * (setting("lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
        return cls(scale, setting("final_logit_softcapping"))

    def log_softmax(self, logits: Tensor, temperatures: Tensor | None) -> Tensor:
        logits = logits.float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return (logits if temperatures is None else logits / temperatures).log_softmax(-1)


def _entropy(logprobs: Tensor) -> Tensor:
    return -torch.linalg.vecdot(logprobs.exp(), logprobs)  # type: ignore[no-any-return]


def _add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(not overwrite))
    else:  # a product of float32 copies would leave a GPU's tensor cores idle
        (total.copy_ if overwrite else total.add_)(left @ right)


class _Head(torch.autograd.Function):
    """The backward pass computes each chunk's logits again, but for the last chunk's, which are still at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        chunks: list[_LogitsChunk],
        targets: int,
        transform: _LogitTransform,
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = rows.new_empty(targets, dtype=torch.float32), rows.new_empty(len(rows), dtype=torch.float32)
        logits = None
        for chunk in chunks:
            logits = linear(rows[chunk.rows], weight, bias)
            table = transform.log_softmax(logits, chunk.temperatures)
            logprobs[chunk.targets] = table.take(chunk.places)
            entropy[chunk.rows] = _entropy(table)
        ctx.save_for_backward(rows, weight, bias, logits)
        ctx.chunks, ctx.transform = chunks, transform
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, by_logprob: Tensor | None, by_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, weight, bias, last_logits = ctx.saved_tensors
        by_rows = torch.zeros_like(rows)
        # Chunks are summed in float32, and autograd rounds the sum once. Rounding after each would add up.
        # The first chunk overwrites it, which saves clearing the model's largest tensor.
        blank = torch.empty_like if ctx.chunks else torch.zeros_like
        by_weight = blank(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in ctx.chunks:
            logits = last_logits if chunk is ctx.chunks[-1] else linear(rows[chunk.rows], weight, bias)
            with torch.enable_grad():
                logits = logits.detach().requires_grad_()
                table = ctx.transform.log_softmax(logits, chunk.temperatures)
                total = table.new_zeros(())
                if by_logprob is not None:
                    total = total + table.flatten().index_select(0, chunk.places) @ by_logprob[chunk.targets]
                if by_entropy is not None:
                    total = total + _entropy(table) @ by_entropy[chunk.rows]
            (by_logits,) = torch.autograd.grad(total, logits)
            by_rows[chunk.rows] = by_logits @ weight
            if by_weight is not None:
                _add_product(by_weight, by_logits.T, rows[chunk.rows], overwrite=chunk is ctx.chunks[0])
            if by_bias is not None:
                by_bias += by_logits.sum(0, dtype=torch.float32)
        return by_rows, by_weight, by_bias, None, None, None
