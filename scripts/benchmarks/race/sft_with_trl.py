"""TRL's side of the benchmark `sft`, run by the Python of TRL's own environment. It prints when each step ends."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from scripts.benchmarks.race.trl_settings import SETTINGS


class Clock(TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        print(time.time(), flush=True)


def main(model: str, rows: Path, batch_size: int, steps: int, lr: float) -> None:
    disable_progress_bars()
    settings = SFTConfig(
        output_dir=str(rows.with_name("trl")),
        max_steps=steps,
        learning_rate=lr,
        per_device_train_batch_size=batch_size,
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="steps",  # a checkpoint at the end, as ours writes
        save_steps=steps,
        **SETTINGS,
    )
    dataset = Dataset.from_list([json.loads(line) for line in rows.read_text().splitlines()])
    trainer = SFTTrainer(model, settings, train_dataset=dataset, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5]))
