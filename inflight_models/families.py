"""Which class a checkpoint loads as, and where its language model lies beside its towers for images and sound."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

# Their whole classes are laid out unlike the others, so only their language models are loaded.
_TEXT_ONLY = {"emu3", "llama4", "mllama"}


def model_class(settings: Any) -> Any:
    """The checkpoint's own class, so that what is saved again has lost nothing."""
    kind = type(settings)
    sees = hasattr(settings, "vision_config") and settings.model_type not in _TEXT_ONLY
    if sees and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError("it is no causal language model")
    return MODEL_FOR_CAUSAL_LM_MAPPING[kind]


def decoder(model: Any) -> Any:
    """The language model, without its output head."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def towers(model: Any) -> dict[str, Any]:
    """By name: the encoders beside the decoder, and what projects their output."""
    if decoder(model) is model.base_model:
        return {}
    children = model.base_model.named_children()
    return {f"{model.base_model_prefix}.{name}": each for name, each in children if each is not decoder(model)}


def text_name(name: str) -> str:
    """A tensor's name in the language model alone, which is how earlier releases saved Qwen3.5."""
    return name.replace(".language_model.", ".")


def sees_ahead(settings: Any, window: int | None) -> bool:
    """Whether, in a layer with that window, a token of an image attends to the rest of the image."""
    if getattr(settings.get_text_config(), "use_bidirectional_attention", None) == "vision":  # the larger Gemma 4
        return window is not None
    return bool(settings.model_type == "gemma3")
