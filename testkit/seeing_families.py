"""Tiny models that see, each with its family's own processor, and their plain forward pass on images."""

import io
import json
from typing import NamedTuple

import torch
from PIL import Image
from safetensors.torch import load_file, save
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from testkit.families import FAMILIES
from testkit.tiny_model import build_tokenizer

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if TAKES_STRINGS and message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # vLLM normalises only if the file says how


class Family(NamedTuple):
    text: dict
    settings: dict  # of the whole model; a text is a token, and stands for its id
    tokens: dict  # special tokens, by the names that the processor knows them by
    marker: str
    image_processor: dict
    processor: dict = {}


def _qwen(text, **tower):
    axes = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}
    tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    tokens = {name: f"<|{name}|>" for name in ("image", "video", "vision_start", "vision_end")}
    return Family(
        {**text, "rope_parameters": axes},
        {"vision_config": {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, **tower}}
        | {f"{name}_token_id": token for name, token in tokens.items()},
        {f"{name}_token": token for name, token in tokens.items()},
        "<|vision_start|><|image|><|vision_end|>",
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 256, "max_pixels": 1024},
    )


_POOLING = {"pooling_kernel_size": 2, "default_output_length": 70}
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
SEEING = {
    "qwen3_vl": _qwen(FAMILIES["llama"], deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(FAMILIES["qwen3_5_text"]),
    "qwen3_5_moe": _qwen(FAMILIES["qwen3_5_moe_text"]),
    "gemma3": Family(
        FAMILIES["gemma3_text"],
        {"vision_config": {**_TOWER, "image_size": 24}, "mm_tokens_per_image": 9}
        | {f"{name}_index": token for name, token in _GEMMA.items()},
        _GEMMA,
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        {"image_seq_length": 9},
    ),
    "gemma4": Family(
        {**FAMILIES["gemma4_text"], "use_bidirectional_attention": "vision"},
        {"vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, **_POOLING}}
        | {f"{name}_id": token for name, token in _GEMMA.items()},
        _GEMMA | {f"{name}_token": f"<|{name}|>" for name in ("audio", "boa", "eoa", "video")},
        "<image_soft_token>",
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
    ),
    "mistral3": Family(
        {**FAMILIES["llama"], "model_type": "mistral"},
        {
            "vision_config": {**_TOWER, "model_type": "pixtral", "image_size": 32, "head_dim": 8},
            "image_token_index": "[IMG]",
        },
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "[IMG]",
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 32}},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "idefics3": Family(  # SmolVLM's
        {**FAMILIES["llama"], "model_type": "llama"},
        {"vision_config": {**_TOWER, "image_size": 16}, "image_token_id": "<image>", "scale_factor": 2},
        {"image_token": "<image>", "fake_token": "<fake_token_around_image>", "utterance_token": "<end_of_utterance>"},
        "<image>",
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"image_seq_len": 4},
    ),
}


def build_seeing(name, folder, **changes):
    family, tokenizer = SEEING[name], build_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(family.tokens.values())})
    if name == "gemma3":  # whose processor's line breaks merge with the template's
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", family.marker).replace(
        "TAKES_STRINGS", str(name != "idefics3")
    )
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(saved | {"extra_special_tokens": family.tokens}))
    (folder / "preprocessor_config.json").write_text(json.dumps(_NORMALISED | family.image_processor))
    (folder / "processor_config.json").write_text(json.dumps(family.processor))
    settings = {
        key: tokenizer.convert_tokens_to_ids(value) if isinstance(value, str) else value
        for key, value in family.settings.items()
    }
    ends = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": tokenizer.pad_token_id}
    tied = {"tie_word_embeddings": name.startswith(("gemma", "qwen3_vl"))}
    text = {**family.text, "vocab_size": len(tokenizer), "initializer_range": 0.2, **ends, **tied, **changes}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, text_config=text, **settings, **tied))
    for key, weight in model.named_parameters():  # some start at 0, or too small for an image to matter
        if weight.ndim > 1 and not any(part in key for part in ("language_model", "text_model", "lm_head")):
            torch.nn.init.normal_(weight, std=0.2)
        elif name == "gemma4" and "q_norm" in key:  # nothing else scales its attention, which then magnifies rounding
            torch.nn.init.constant_(weight, 0.25)
    model.save_pretrained(folder)
    if name == "gemma3":  # under the names that its checkpoints on the hub have, which vLLM expects
        weights = load_file(path := folder / "model.safetensors")
        renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
        path.write_bytes(save(renamed, {"format": "pt"}))
    return folder


def plain_logits(model, prompt, completion, images):
    """By the model's own forward pass on one sequence. `images` are the bytes of those in the prompt."""
    ids, inputs = torch.tensor([prompt + completion[:-1]]), {}
    if images:
        processor = AutoProcessor.from_pretrained(model.name_or_path)
        pictures = [Image.open(io.BytesIO(each)) for each in images]
        made = processor(text=[" ".join([processor.image_token] * len(images))], images=[pictures], return_tensors="pt")
        is_image = (ids == model.config.image_token_id).long()
        inputs = {key: is_image if "token_type" in key else value for key, value in made.items()}
        del inputs["input_ids"], inputs["attention_mask"]
    return model(ids, **inputs, use_cache=False).logits[0, len(prompt) - 1 :]
