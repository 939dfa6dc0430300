"""TRL's arm of the race on the reasoning recipe, run by the Python of TRL's own environment."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

from scripts.benchmarks.race.reporter import Reporter
from scripts.benchmarks.race.trl_settings import SETTINGS
from testkit.race.puzzles import JUDGED_EVERY, PuzzleJudge, prompt_of, puzzles_of


def main(recipe: dict[str, Any], folder: Path) -> None:
    orchestrator, model = recipe["orchestrator"], recipe["model"]["name"]
    drawn = [(env["weight"], puzzles_of(env)) for env in orchestrator["env"]]
    mixed = [puzzle for weight, puzzles in drawn for puzzle in puzzles * weight if not puzzle.held_out]

    def solved(completions: list[Any], index: list[int], **_: Any) -> list[float]:
        return [mixed[at].score(reply[0]["content"]) for reply, at in zip(completions, index, strict=True)]

    settings = GRPOConfig(
        output_dir=str(folder),
        seed=recipe["seed"],
        max_steps=recipe["max_steps"],
        learning_rate=recipe["trainer"]["lr"],
        adam_beta2=recipe["trainer"]["beta2"],
        per_device_train_batch_size=orchestrator["batch_size"],
        num_generations=orchestrator["rollouts_per_example"],
        max_completion_length=orchestrator["sampling"]["max_tokens"],
        loss_type="grpo",  # a mean for each sequence, as in the recipe, or the long replies would drown the others
        beta=0.0,
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="no",
        **SETTINGS,
    )
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    rows = Dataset.from_list([{"prompt": prompt_of(puzzle), "index": at} for at, puzzle in enumerate(mixed)])
    judge = PuzzleJudge([puzzles for _, puzzles in drawn], tokenizer, settings.max_completion_length)
    reporter = Reporter(judge, JUDGED_EVERY)
    trainer = GRPOTrainer(model, solved, settings, rows, processing_class=tokenizer, callbacks=[reporter])
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
