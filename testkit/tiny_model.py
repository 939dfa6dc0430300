"""A tiny chat model, built on the spot, that both servers and the trainer can load."""

import random
from pathlib import Path

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>\n"
    "{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    "{% if (messages[-1].content or '').startswith('ponder') %}<think>{% endif %}{% endif %}"  # as R1's always does
)
LETTERS = "abcd"


def build_tokenizer():
    """Byte-level, with a few merges, so that a text has more than one spelling in ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["user", "assistant", "system", "tool", "name", "arguments"]
    merges = list(dict.fromkeys((word[:cut], word[cut]) for word in words for cut in range(1, len(word))))
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|pad|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<think>", "</think>"])  # which decoding skips unless it is told not to
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=CHAT_TEMPLATE
    )


def build_tiny_model(folder, seed=0, lesson=None, lesson_steps=60, tied=False):
    """Save a two-layer Llama. With `lesson(rng) -> (messages, tools, reply)`, it first learns to reply that way."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = build_tokenizer()
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        initializer_range=0.05,
        tie_word_embeddings=tied,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = LlamaForCausalLM(config)
    if lesson:
        _teach(model, tokenizer, lesson, lesson_steps, random.Random(seed))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def half_sure_echo(rng):
    """Asked a letter, mostly say the one before it. That teaches reading the question, and leaves RL its work."""
    asked = rng.randrange(len(LETTERS))
    return [{"role": "user", "content": LETTERS[asked]}], None, LETTERS[asked if rng.random() < 0.3 else asked - 1]


def _teach(model, tokenizer, lesson, steps, rng):
    import torch
    from torch.nn.utils.rnn import pad_sequence

    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for _ in range(steps):
        ids, labels = [], []
        for messages, tools, reply in (lesson(rng) for _ in range(16)):
            text = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
            prompt, answer = tokenizer.encode(text), tokenizer.encode(reply + tokenizer.eos_token)
            ids.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
        inputs = pad_sequence(ids, batch_first=True, padding_value=tokenizer.pad_token_id)
        model(input_ids=inputs, labels=pad_sequence(labels, batch_first=True, padding_value=-100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
