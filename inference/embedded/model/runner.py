"""Runs a model on the rows of a step, once it has shown that this gives the model's own results."""

import copy
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from inference.embedded.model.attention import IMPLEMENTATION, KVCache, StepAttention
from inference.embedded.model.experts import ExpertCache
from inference.embedded.model.lora import Adapter
from inference.embedded.model.states import StateCache
from inference.embedded.model.tiles import Span
from inflight_common.errors import ConfigError
from inflight_models import vision
from inflight_models.families import decoder, sees_ahead, towers
from inflight_models.recurrent import RECURRENT_LAYER, accept_segments, check_followed, recurrent_layers
from inflight_models.routers import Routers
from inflight_models.segments import Segment, Segments
from inflight_models.sight import Picture

if TYPE_CHECKING:
    from inflight_models.processing import ImageProcessor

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
        self.experts: ExpertCache | None = None
        self._processor: ImageProcessor | None = None
        self.sees_ahead = sees_ahead(model.config, window=1)  # in some layer. A step then never parts an image.
        self._features: dict[tuple[Adapter | None, int], vision.Features] = {}  # of the last step's images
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

    @torch.inference_mode()
    def record_experts(self) -> None:
        """After `reserve`."""
        try:
            self.experts = ExpertCache(Routers(self.model), self.cache_tokens)
            self.forward([0], [Span(np.arange(1), 0, 0)], [0])
        except (ValueError, NotImplementedError) as error:
            raise ConfigError(f"trainer.router_replay does not work on this model: {error}. Remove it.") from None

    @torch.inference_mode()
    def accept_images(self, processor: "ImageProcessor") -> None:
        """Raises ValueError unless a prompt with an image gives the model's own results."""
        for tower in towers(self.model).values():
            if getattr(tower, "_supports_sdpa", False):
                tower.set_attn_implementation("sdpa")
        ids, sight, inputs = processor.probe()
        with vision.own_attention(self.model):
            inputs = vision.on_device(self.model, {"input_ids": [ids], **inputs})
            expected = self.model(**inputs, use_cache=False, logits_to_keep=_CHECK_TOKENS).logits[0]
        self._processor = processor
        spare = copy.copy(self)  # with caches of its own
        spare._cache, spare.states, spare.experts = KVCache(len(ids)), self.states and StateCache(_LEAST_STATES), None
        found = spare.forward(ids, [Span(np.arange(len(ids)), 0, 0, sight)], list(range(len(ids)))[-_CHECK_TOKENS:])
        if not self._agrees(found, expected):
            raise ValueError("it reads them in a way that the embedded server can't repeat")

    def forget_images(self) -> None:
        """The weights have changed."""
        self._features = {}

    def forward(self, ids: list[int], spans: list[Span], rows: list[int], adapter: Adapter | None = None) -> Tensor:
        """Write the keys and values of `ids` to their slots, and return the logits of `rows`."""
        positions = np.concatenate([np.arange(span.start, len(span.path)) for span in spans])
        recurrent = {}
        if self.states:
            lengths = [Segment(len(span.rows)) for span in spans]
            recurrent["segments"] = segments = Segments(lengths, self.device, self.states.before(spans))
        earlier, self._features = self._features, {}
        features, stretches = (
            partial(self._encode, earlier, adapter),
            [span.stretch for span in spans if self._processor],
        )
        ahead = partial(sees_ahead, self.model.config) if self.sees_ahead else None
        with adapter.applied() if adapter else nullcontext(), vision.showing(self.model, stretches, features):
            output = self.model(
                input_ids=torch.tensor([ids], device=self.device),
                position_ids=torch.from_numpy(positions)[None].to(self.device),
                logits_to_keep=torch.tensor(rows, dtype=torch.long, device=self.device),
                use_cache=False,
                step_attention=StepAttention(self._cache, spans, self.device, ahead),
                **recurrent,
            )
        if self.states:
            check_followed(self.model, segments)
            self.states.save(spans, segments.final)
            self._state_bytes = sum(each.nbytes for each in segments.final[0])
        if self.experts:
            self.experts.save(spans)
        logits: Tensor = output.logits[0]
        return logits

    def _encode(
        self, earlier: dict[Any, vision.Features], adapter: Adapter | None, picture: Picture
    ) -> vision.Features:
        """A long prompt takes several steps, and its image is encoded only for the first."""
        assert self._processor
        key = adapter, picture.key
        self._features[key] = earlier.get(key) or vision.encode(self.model, self._processor.inputs(picture))
        return self._features[key]

    def _agrees(self, found: Tensor, expected: Tensor) -> bool:
        error = float((found.float() - expected.float()).norm() / expected.float().norm())
        return not error > (1e-3 if self.model.dtype == torch.float32 else 0.2)

    @torch.inference_mode()
    def _take_over_attention(self) -> None:
        """Compute a text plainly, then in two steps behind another text. Any other way between tokens will show."""
        size, half = _CHECK_TOKENS, _CHECK_TOKENS // 2
        text, other = np.random.default_rng(0).integers(self.vocabulary_size, size=(2, size)).tolist()
        expected = self.model(input_ids=torch.tensor([text], device=self.device), use_cache=False).logits[0, half:]
        refusal = f"the embedded server can't run {type(self.model).__name__}"
        try:
            decoder(self.model).set_attn_implementation(IMPLEMENTATION)
            if self.states:
                accept_segments(self.model, self.device)
            slots = np.arange(2 * size)
            self.forward(other + text[:half], [Span(slots[size:], 0, 0), Span(slots[:half], 0, size)], [0])
            actual = self.forward(text[half:], [Span(slots[:size], half, 0)], list(range(size - half)))
            agrees = self._agrees(actual, expected)
        except NotImplementedError as failure:
            raise ConfigError(f"{refusal}: {failure}. {_USE_VLLM}") from None
        except (TypeError, KeyError, ValueError, RuntimeError, IndexError, AttributeError) as failure:
            raise ConfigError(f"{refusal}: it doesn't take packed tokens ({failure!r}). {_USE_VLLM}") from None
        if not (self._cache.bytes_per_token and agrees):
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
