"""The held-out reward that a model earns on average at temperature 1. It is computed, so it has no sampling noise."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from testkit.race.task import examples


class Judge:
    def __init__(self, task: str, turns: int, tokenizer: Any) -> None:
        texts, self._answers = [], []
        for example in examples(task, turns)[1]:
            messages, spans = [*example["prompt"][:-1]], []
            for question, answer in zip([example["prompt"][-1], *example["later"]], example["answers"], strict=True):
                messages.append(question)
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                ids = [*prompt, *tokenizer.encode(answer), tokenizer.eos_token_id]
                spans.append(slice(len(prompt), len(ids)))
                messages.append({"role": "assistant", "content": answer})
            texts.append(torch.tensor(ids))
            self._answers.append(spans)
        self._ids = pad_sequence(texts, batch_first=True)
        self._shared = int((self._ids == self._ids[0]).all(0).cumprod(0).sum())

    @torch.no_grad()
    def __call__(self, model: Any) -> float:
        ids, shared = self._ids, self._shared
        cache = model.base_model(ids[:1, :shared], use_cache=True).cache
        cache.batch_repeat_interleave(len(ids))
        hidden = model.base_model(ids[:, shared:-1], cache=cache).last_hidden_state
        answered = torch.zeros_like(ids, dtype=torch.bool)
        for row, spans in zip(answered, self._answers, strict=True):
            for span in spans:
                row[span] = True
        table = model.lm_head(hidden[answered[:, shared + 1 :]]).log_softmax(-1)
        logprobs = torch.zeros(ids.shape).masked_scatter(answered, table.gather(1, ids[answered, None]))
        right_so_far = logprobs.cumsum(1).exp()
        ends = torch.tensor([[span.stop - 1 for span in spans] for spans in self._answers])
        return float(right_so_far.gather(1, ends).mean())
