"""TRL's arm, run by the Python of TRL's own environment. It prints a JSON line for each step."""

import asyncio
import json
import sys
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

from scripts.benchmarks.race.reporter import Reporter
from scripts.benchmarks.race.trl_settings import SETTINGS
from testkit.race.judge import Judge
from testkit.race.task import MAX_TOKENS, MODEL, Race, Tool, examples, reward


class Rollouts:
    """Goes as TRL's own tool loop does, which needs a model that writes tool calls: the whole batch generates a turn,
    and then all its tools run at once."""

    def __init__(self, race: Race) -> None:
        self._turns, self._tool = race.turns, Tool(race)
        self._later = {row["prompt"][-1]["content"]: row["later"] for row in examples(race.task, race.turns)[0]}

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        tokenizer = trainer.processing_class
        prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        completions, masks, replies = ([list[Any]() for _ in prompts] for _ in range(3))
        for turn in range(self._turns):
            if turn:
                questions = asyncio.run(self._fetch([self._later[each[-1]["content"]][turn - 1] for each in prompts]))
                for completion, mask, question in zip(completions, masks, questions, strict=True):
                    ending = "" if completion[-1] == tokenizer.eos_token_id else tokenizer.eos_token
                    text = f"{ending}\n<|im_start|>user\n{question['content']}<|im_end|>\n<|im_start|>assistant\n"
                    completion += tokenizer.encode(text)
                    mask += [0] * (len(completion) - len(mask))
            so_far = [prompt + completion for prompt, completion in zip(prompt_ids, completions, strict=True)]
            for index, sampled in enumerate(trainer._generate_single_turn(so_far, None, {}, 1)[0]):
                completions[index] += sampled
                masks[index] += [1] * len(sampled)
                replies[index].append(tokenizer.decode(sampled, skip_special_tokens=True))
        ids = {"prompt_ids": prompt_ids, "completion_ids": completions}
        return {**ids, "logprobs": None, "env_mask": masks, "replies": replies}

    async def _fetch(self, questions: list[Any]) -> list[Any]:
        return await asyncio.gather(*map(self._tool.fetch, questions))


def rewards(completions: list[Any], answers: list[Any], replies: list[Any] | None = None, **_: Any) -> list[Any]:
    return list(map(reward, replies or [[each[0]["content"]] for each in completions], answers))


def main(race: Race, folder: str) -> None:
    settings = GRPOConfig(
        output_dir=folder,
        seed=race.seed,
        max_steps=race.steps,
        learning_rate=race.lr,
        per_device_train_batch_size=race.batch_size,
        num_generations=race.group_size,
        max_completion_length=MAX_TOKENS,
        beta=0.0,
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="no",
        **SETTINGS,
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    trainer = GRPOTrainer(
        MODEL,
        rewards,
        settings,
        Dataset.from_list(examples(race.task, race.turns)[0]),
        processing_class=tokenizer,
        callbacks=[Reporter(Judge(race.task, race.turns, tokenizer))],
        rollout_func=Rollouts(race) if race.turns > 1 else None,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main(Race(**json.loads(sys.argv[1])), sys.argv[2])
