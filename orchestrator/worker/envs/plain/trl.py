"""TRL's `rollout_func(prompts, trainer)`, called with one prompt for each rollout.

It generates through a stand-in for the trainer, so each of its calls is recorded like any other, with its own prompt,
version and temperature. The ids that it returns only say which of those tokens are trained.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from orchestrator.worker.envs.blocking import off_the_loop
from orchestrator.worker.envs.chat_template import SAMPLE_CHATS, ChatTemplate
from orchestrator.worker.envs.interface import Episode, Policy, Reply, RunFacts, met_limit
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.envs.plain.alignment import loss_masks
from orchestrator.worker.envs.plain.handle import Handle
from orchestrator.worker.envs.thinking import split_thinking

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


@dataclass(frozen=True, slots=True)
class TrainerState:
    global_step: int
    max_steps: int | None


class RolloutFunc:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def configure(self, run: RunFacts) -> None:
        from transformers import AutoTokenizer

        self._run = run
        self._tokenizer = AutoTokenizer.from_pretrained(run.model)
        if run.chat_template:
            self._tokenizer.chat_template = Path(run.chat_template).read_text(encoding="utf-8")
        self._template = ChatTemplate(self._sample_chat())

    def _sample_chat(self) -> dict[str, int]:
        for messages in SAMPLE_CHATS:
            with suppress(Exception):  # a template is a program, and a model may have none
                ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                return dict(zip(self._tokenizer.convert_ids_to_tokens(ids), ids, strict=True))
        return {}

    def _text(self, prompt_ids: Sequence[int], ids: list[int], policy: Policy) -> str:
        """The completion as `policy.chat` would give it. Special tokens stay, since tags may be among them."""
        tokenizer = self._tokenizer
        bounds = {*self._template.turn_tokens.values(), tokenizer.eos_token_id, tokenizer.pad_token_id}
        text: str = self._template.opened_thinking(tokenizer.decode(prompt_ids))
        text += tokenizer.decode([token for token in ids if token not in bounds])
        parts = split_thinking(text, met_limit(policy))
        return parts.content if parts.unfinished or policy.sampling.separate_reasoning else text

    async def play(self, prompt: Any, policy: Policy, handle: Handle, episode: Episode) -> dict[str, Any]:
        """Sets the episode's loss masks, and returns the fields for its rewards."""
        output = await off_the_loop(self._function, [prompt], _stand_in(policy, handle, self._tokenizer, self._run))
        if not isinstance(output, Mapping) or any(key not in output for key in _REQUIRED):
            raise ValueError(f"rollout_func must return a dict with {', '.join(_REQUIRED)}")
        for key in (*_REQUIRED, "env_mask"):
            if output.get(key) is not None and len(output[key]) != 1:
                raise ValueError(
                    f"rollout_func returned {len(output[key])} rows of {key} for one prompt. "
                    "Return one for each prompt: rollouts_per_example makes the group."
                )
        ids = [int(token) for token in output["completion_ids"][0]]
        mask = [1] * len(ids) if output.get("env_mask") is None else [int(bool(m)) for m in output["env_mask"][0]]
        if len(mask) != len(ids):
            raise ValueError(f"rollout_func returned an env_mask of {len(mask)} for {len(ids)} completion_ids")
        logprobs = [each[0] if isinstance(each, list) else each for each in output["logprobs"][0]]
        episode.loss_masks = loss_masks(policy.calls, ids, logprobs if len(logprobs) == len(ids) else None, mask)
        text = self._text([int(token) for token in output["prompt_ids"][0]], ids, policy)
        completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        extra = {key: value for key, value in output.items() if key not in (*_REQUIRED, "env_mask")}
        rows = {key: next(iter(value), None) if isinstance(value, list) else value for key, value in extra.items()}
        return {**rows, "completion": completion, "completion_ids": ids}


def _stand_in(policy: Policy, handle: Handle, tokenizer: Any, run: RunFacts) -> SimpleNamespace:
    """What TRL's `generate_rollout_completions` and its examples read of a `GRPOTrainer` in server mode."""
    sampling = policy.sampling
    settings = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "min_p": None,
        "repetition_penalty": 1.0,
        "max_completion_length": sampling.max_tokens or run.max_seq_len,
        "chat_template_kwargs": sampling.chat_template_kwargs,
        "num_generations": 1,
        "use_vllm": True,
        "vllm_mode": "server",
    }
    client = SimpleNamespace(
        generate=lambda prompts, n=1, **options: handle.call(_generate(policy, prompts, n, options)),
        chat=lambda messages, n=1, **options: handle.call(_generate(policy, messages, n, options)),
    )
    return SimpleNamespace(
        **settings,
        args=SimpleNamespace(**settings, generation_kwargs=None, report_to=[]),
        processing_class=tokenizer,
        tokenizer=tokenizer,
        tools=None,
        chat_template=None,
        state=TrainerState(policy.version, run.max_steps),
        accelerator=SimpleNamespace(is_main_process=True, process_index=0, num_processes=1),
        vllm_client=client,
        vllm_generation=SimpleNamespace(vllm_client=client, generate=partial(_generate_ids, policy, handle)),
        policy=handle,
    )


async def _generate(policy: Policy, prompts: Sequence[Any], n: int, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("temperature", policy.sampling.temperature) != policy.sampling.temperature:
        warn_once("rollout_func's own temperature is not used: the config's sampling decides")
    stop = options.get("stop") or (options.get("generation_kwargs") or {}).get("stop") or ()

    async def one(prompt: Any) -> Reply:
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            return await policy.complete(prompt, stop=stop)
        return await policy.chat(prompt, tools=options.get("tools") or (), stop=stop)

    replies = await asyncio.gather(*(one(prompt) for prompt in prompts for _ in range(n)))
    return {
        "prompt_ids": [reply.prompt_ids for reply in replies[::n]],
        "completion_ids": [reply.completion_ids for reply in replies],
        "logprobs": [reply.logprobs for reply in replies],
    }


def _generate_ids(policy: Policy, handle: Handle, prompts: Sequence[Any], *_: Any, **__: Any) -> Any:
    """`VLLMGeneration.generate`, whose prompts are repeated already, and which lists alternatives for each token."""

    async def generate() -> tuple[Any, ...]:
        output = await _generate(policy, prompts, 1, {})
        logprobs, ids = ([[[each] for each in row] for row in output[key]] for key in ("logprobs", "completion_ids"))
        return output["prompt_ids"], output["completion_ids"], logprobs, ids, None

    return handle.call(generate())
