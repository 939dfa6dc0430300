"""Kuhn poker by self-play. Exploitability is computed from the model's probabilities, so it has no sampling noise."""

import time
from functools import cache, partial
from pathlib import Path

import torch
from kuhn_poker import prompt
from kuhn_poker.exploitability import exploitability
from transformers import AutoTokenizer

from contracts.store.folder import RunFolder
from scripts.benchmarks.race.arms import load
from scripts.studies import running
from scripts.studies.running import Settings
from testkit.runs import merged
from testkit.studies import Figures, Interval, Results, Table

SEEDS = range(1, 4)  # it was tuned on seed 0
_AT_RANDOM = exploitability(lambda *_: 0.5)


def exploitability_of(weights: Path) -> float:
    """A move counts only as its word and then the end of the turn. Any other reply is taken for an illegal one."""
    model, tokenizer = load(weights), AutoTokenizer.from_pretrained(weights)

    @cache
    @torch.no_grad()
    def chance(card: str, history: str, move: str) -> float:
        messages = [{"role": "user", "content": prompt(card, history)}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(move), tokenizer.eos_token_id]
        chances = model(torch.tensor([ids + reply[:-1]])).logits[0, len(ids) - 1 :].softmax(-1)
        return float(chances[range(len(reply)), reply].prod())

    return exploitability(chance)


def train(settings: Settings, seed: int) -> Figures:
    with running.new_run(merged(settings, {"keep": {"weights": "all"}}), seed) as config:
        started = time.time()
        running.rl("train", config)
        seconds, weights = round(time.time() - started), RunFolder(config.with_name("run")).weights
        steps = range(settings["sft"]["steps"], settings["max_steps"] + 1, 25)
        return {
            "seconds": seconds,
            "exploitability": {str(step): round(exploitability_of(weights.folder(step)), 4) for step in steps},
            "against_random": round(running.metrics(config)[-1]["eval"]["kuhn-poker"], 4),
        }


def run(results: Results) -> None:
    settings = running.recipe("self_play")
    for seed in SEEDS:
        results.once("recipe", seed, settings, partial(train, settings, seed))


def table(results: Results) -> Table:
    """The target is half of the warm-up's exploitability, or of that of legal moves at random if that is less."""
    lines: Table = [["seed", "after the warm-up", "after self-play", "chips against random moves", "seconds", "halved"]]
    columns = []
    for row in results.of("recipe"):
        warm, *_, end = row["exploitability"].values()
        columns.append(figures := (warm, end, row["against_random"]))
        halved = "yes" if end <= min(warm, _AT_RANDOM) / 2 else "no"
        lines.append([row["seed"], *(f"{each:.2f}" for each in figures), row["seconds"], halved])
    return [*lines, ["mean", *(f"{Interval.of(each):.2f}" for each in zip(*columns, strict=True)), "", ""]]
