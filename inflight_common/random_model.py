"""A small chat model with random weights, written without torch. The same shape and seed give the same files."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from inflight_common.errors import ConfigError

_START, _END, _PAD = "<|im_start|>", "<|im_end|>", "<|pad|>"
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<answer>", "</answer>")
_ROLES = ("system", "user", "assistant", "tool")  # in bytes, they would be most of a short conversation
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}<|im_end|>"
    "{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>"
    '{"name": {{ call.function.name | tojson }}, "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class RandomModel(NamedTuple):
    layers: int
    hidden_size: int
    heads: int
    intermediate_size: int
    rope_theta: int
    seed: int
    tokens: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Stored runs go on from these weights, so a change to them needs another name."""
        tokens = f"-{hashlib.sha256(json.dumps(self.tokens).encode()).hexdigest()[:8]}" * bool(self.tokens)
        return "random-qwen3-l{}-h{}-a{}-i{}-r{}-seed{}".format(*self) + tokens

    @property
    def folder(self) -> Path:
        from huggingface_hub.constants import HF_ASSETS_CACHE

        return Path(HF_ASSETS_CACHE, "inflight-rl", self.name).absolute()

    def write(self) -> None:
        """Unless it is there. Several processes may do so at once."""
        from safetensors.numpy import save_file

        if (folder := self.folder).is_dir():
            return
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (staged := Path(scratch, self.name)).mkdir()
                vocabulary, end_id = _write_tokenizer(staged, self.tokens)
                (staged / "config.json").write_text(json.dumps(self._settings(vocabulary, end_id), indent=2))
                save_file(self._tensors(vocabulary), staged / "model.safetensors", {"format": "pt"})
                staged.rename(folder)
        except OSError as error:
            if not folder.is_dir():
                raise ConfigError(
                    f"can't write {folder}: {error.strerror}. Set HF_HOME to a writable folder."
                ) from None

    def _settings(self, vocabulary: int, end_id: int) -> dict[str, Any]:
        return {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "dtype": "float32",
            "vocab_size": vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "head_dim": self.hidden_size // self.heads,
            "max_position_embeddings": 32768,
            "rope_theta": float(self.rope_theta),
            "tie_word_embeddings": False,
            "eos_token_id": end_id,
        }

    def _tensors(self, vocabulary: int) -> dict[str, Any]:
        import numpy as np

        hidden, inner, head = self.hidden_size, self.intermediate_size, self.hidden_size // self.heads
        layer: dict[str, tuple[int, ...]] = {
            **{f"self_attn.{each}_proj": (hidden, hidden) for each in "qkvo"},
            **{f"self_attn.{each}_norm": (head,) for each in "qk"},
            **{f"mlp.{each}_proj": (inner, hidden) for each in ("gate", "up")},
            "mlp.down_proj": (hidden, inner),
            **{f"{each}_layernorm": (hidden,) for each in ("input", "post_attention")},
        }
        shapes = {
            "model.embed_tokens": (vocabulary, hidden),
            **{f"model.layers.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()},
            "model.norm": (hidden,),
            "lm_head": (vocabulary, hidden),
        }
        random = np.random.RandomState(self.seed % 2**32)  # the one generator whose numbers NumPy promises to keep

        def drawn(name: str, shape: tuple[int, ...]) -> Any:
            if len(shape) == 1:
                return np.ones(shape)
            # transformers' 0.02 suits wide models. A narrow one learns far sooner from weights scaled to its width.
            return random.normal(0, 1 if "embed" in name else (3 * shape[1]) ** -0.5, shape)

        return {f"{name}.weight": drawn(name, shape).astype(np.float32) for name, shape in shapes.items()}


def _write_tokenizer(folder: Path, tokens: tuple[str, ...]) -> tuple[int, int]:
    """A token for each byte, a few tags, and `tokens`. Returns how many that makes, and the id that ends a turn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END, _PAD])
    tokenizer.add_tokens([*_TAGS, *(f"{role}\n" for role in _ROLES), *tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "pad_token": _PAD}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return tokenizer.get_vocab_size(), tokenizer.get_vocab()[_END]
