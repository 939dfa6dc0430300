"""The arm of TRL's AsyncGRPOTrainer, patched for a CPU, and run by the Python of TRL's own environment."""

import json
import os
import sys
from pathlib import Path
from typing import Any, ClassVar

from datasets import Dataset
from transformers import PrinterCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout

from scripts.benchmarks.race.async_trl_shims import patch
from scripts.benchmarks.race.trl_settings import SETTINGS
from testkit.race.task import MAX_TOKENS, MODEL, Race, Tool, examples, reward

_HEADERS = {"Authorization": f"Bearer {os.environ['INFLIGHT_API_KEY']}"}


class Loop(AsyncRolloutLoop):
    def __init__(self, *arguments: Any, race: Race, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._tool = Tool(race)
        self._examples = {row["prompt"][-1]["content"]: row for row in examples(race.task, race.turns)[0]}

    async def setup(self) -> None:
        self.session.headers.update(_HEADERS)

    async def _init_kv_cap(self) -> None:
        """The server reports no size of its cache, which holds every rollout."""

    async def generate_one(self, prompt: list[Any], tools: list[Any], group_id: int = 0) -> Rollout:
        example, messages, turns, replies = self._examples[prompt[-1]["content"]], list(prompt), [], []
        for question in (None, *example["later"]):
            if question:
                messages.append(await self._tool.fetch(question))
            ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            turns.append(await self.generate_one_turn(ids))
            replies.append(self.tokenizer.decode(turns[-1].output_ids, skip_special_tokens=True))
            messages.append({"role": "assistant", "content": replies[-1]})
        sampled = [token for turn in turns for token in turn.output_ids]
        return Rollout(messages[len(prompt) :], sampled, turns, reward=reward(replies, example["answers"]))


def main(race: Race, folder: Path, url: str, max_staleness: int, token_budget: int) -> None:
    class Trainer(AsyncGRPOTrainer):
        loop_cls = Loop
        _rollout_loop_kwargs: ClassVar = {"race": race}

    patch(folder, _HEADERS)
    settings = AsyncGRPOConfig(
        output_dir=str(folder / "trl"),
        vllm_server_base_url=url,
        seed=race.seed,
        max_steps=race.steps,
        learning_rate=race.lr,
        num_generations=race.group_size,
        max_completion_length=MAX_TOKENS,
        max_staleness=max_staleness,
        token_budget=token_budget,
        save_strategy="no",
        **SETTINGS,
    )
    prompts = Dataset.from_list(examples(race.task, race.turns)[0]).select_columns("prompt").shuffle(race.seed)
    trainer = Trainer(MODEL, args=settings, train_dataset=prompts)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main(Race(**json.loads(sys.argv[1])), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
