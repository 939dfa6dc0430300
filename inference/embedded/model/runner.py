"""Runs a model on the rows of a step, once it has shown that this gives the model's own results."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.embedded.model.attention import IMPLEMENTATION, KVCache, StepAttention
from inference.embedded.model.lora import Adapter
from inference.embedded.model.states import StateCache
from inference.embedded.model.tiles import Span
from inflight_common.errors import ConfigError
from inflight_models.recurrent import RECURRENT_LAYER, accept_segments, check_followed, recurrent_layers
from inflight_models.segments import Segment, Segments

_CHECK_TOKENS = 6
_LEAST_STATES = 4
_LAYERS = {"full_attention", "sliding_attention", RECURRENT_LAYER}
_USE_VLLM = 'Serve it with vLLM: inference.backend = "vllm".'


class Runner:
    def __init__(self, model: Any, max_seq_len: int) -> None:
        """`model` is a transformers causal language model with eager attention. Call `reserve` before `forward`."""
        self.model = model
        self.device: torch.device = model.device
        self.vocabulary_size: int = model.get_input_embeddings().num_embeddings
        self.step_tokens = 512 if self.device.type == "cpu" else 2048
        self._cache = KVCache(2 * _CHECK_TOKENS)
        self.states = StateCache(_LEAST_STATES) if recurrent_layers(model) else None
        self._state_bytes = 0
        _check_config(model.config.get_text_config(), max_seq_len)
        self._take_over_attention()
        self.bytes_per_token = self._cache.bytes_per_token

    @property
    def cache_tokens(self) -> int:
        return self._cache.tokens

    @torch.inference_mode()
    def reserve(self, cache_tokens: int) -> None:
        self._cache = KVCache(cache_tokens)
        if self.states:  # they take as much memory again
            self.states = StateCache(max(cache_tokens * self.bytes_per_token // self._state_bytes, _LEAST_STATES))
        self.forward([0], [Span(np.arange(1), 0, 0)], [0])  # a cache that doesn't fit fails now, not in a request

    def forward(self, ids: list[int], spans: list[Span], rows: list[int], adapter: Adapter | None = None) -> Tensor:
        """Write the keys and values of `ids` to their slots, and return the logits of `rows`."""
        positions = np.concatenate([np.arange(span.start, len(span.path)) for span in spans])
        recurrent = {}
        if self.states:
            lengths = [Segment(len(span.rows)) for span in spans]
            recurrent["segments"] = segments = Segments(lengths, self.device, self.states.before(spans))
        with adapter.applied() if adapter else nullcontext():
            output = self.model(
                input_ids=torch.tensor([ids], device=self.device),
                position_ids=torch.from_numpy(positions)[None].to(self.device),
                logits_to_keep=torch.tensor(rows, dtype=torch.long, device=self.device),
                use_cache=False,
                step_attention=StepAttention(self._cache, spans, self.device),
                **recurrent,
            )
        if self.states:
            check_followed(self.model, segments)
            self.states.save(spans, segments.final)
            self._state_bytes = sum(each.nbytes for each in segments.final[0])
        logits: Tensor = output.logits[0]
        return logits

    @torch.inference_mode()
    def _take_over_attention(self) -> None:
        """Compute a text plainly, then in two steps behind another text. Any other way between tokens will show."""
        size, half = _CHECK_TOKENS, _CHECK_TOKENS // 2
        text, other = np.random.default_rng(0).integers(self.vocabulary_size, size=(2, size)).tolist()
        expected = self.model(input_ids=torch.tensor([text], device=self.device), use_cache=False).logits[0, half:]
        refusal = f"the embedded server can't run {type(self.model).__name__}"
        try:
            self.model.set_attn_implementation(IMPLEMENTATION)
            if self.states:
                accept_segments(self.model, self.device)
            slots = np.arange(2 * size)
            self.forward(other + text[:half], [Span(slots[size:], 0, 0), Span(slots[:half], 0, size)], [0])
            actual = self.forward(text[half:], [Span(slots[:size], half, 0)], list(range(size - half)))
            error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        except NotImplementedError as failure:
            raise ConfigError(f"{refusal}: {failure}. {_USE_VLLM}") from None
        except (TypeError, KeyError, ValueError, RuntimeError, IndexError, AttributeError) as failure:
            raise ConfigError(f"{refusal}: it doesn't take packed tokens ({failure!r}). {_USE_VLLM}") from None
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.2
        if not self._cache.bytes_per_token or error > tolerance:
            raise ConfigError(f"{refusal}: it mixes tokens by other means than plain attention. {_USE_VLLM}")


def _check_config(config: Any, max_seq_len: int) -> None:
    """Refuse what only shows in long texts."""
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYERS:
        raise ConfigError(f"the embedded server can't run a model with {min(others)} layers. {_USE_VLLM}")
    limit = getattr(config, "max_position_embeddings", None) or max_seq_len
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length the longest sequence of a step would change the others
        limit = rope.get("original_max_position_embeddings", limit)
    if max_seq_len > limit:
        raise ConfigError(
            f"model.max_seq_len is {max_seq_len}, but this model can be served only up to {limit}. Lower it."
        )
