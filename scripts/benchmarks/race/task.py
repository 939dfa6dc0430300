"""What every arm of a race trains on. It needs only the standard library, so that peers can import it."""

import asyncio
import random
from dataclasses import dataclass
from itertools import combinations
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 4
Message = dict[str, str]

_QUESTION = "Which is larger, {} or {}?"
_OPENING = [
    {"role": "system", "content": "Answer with a number."},
    {"role": "user", "content": _QUESTION.format(3, 8)},
    {"role": "assistant", "content": "8"},
]
_TRAIN, _HELD_OUT = 1000, 32


@dataclass(frozen=True)
class Race:
    """Say which of two numbers is larger. With several turns, a slow tool fetches each further question."""

    steps: int
    threshold: float
    lr: float
    batch_size: int = 32
    group_size: int = 8
    turns: int = 1
    tool_median_s: float = 0.0
    seed: int = 0


def examples(turns: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """To train on, and held out. No pair of numbers is in both, either way round."""
    rng = random.Random(0)
    pairs = iter(rng.sample(list(combinations(range(10, 100), 2)), (_TRAIN + _HELD_OUT) * turns))
    rows = []
    for _ in range(_TRAIN + _HELD_OUT):
        asked = [next(pairs) for _ in range(turns)]
        first, *later = ({"role": "user", "content": _QUESTION.format(*rng.sample(pair, 2))} for pair in asked)
        rows.append({"prompt": [*_OPENING, first], "later": later, "answers": [str(max(pair)) for pair in asked]})
    return rows[_HELD_OUT:], rows[:_HELD_OUT]


class Tool:
    """Its latency is log-normal, and its nth call takes equally long in every arm."""

    def __init__(self, race: Race) -> None:
        self._median_s, self._random = race.tool_median_s, random.Random(race.seed)

    async def fetch(self, question: Message) -> Message:
        await asyncio.sleep(self._median_s * min(self._random.lognormvariate(0, 1), 20))
        return question


def reward(replies: list[str], answers: list[str]) -> float:
    """The share of the questions that were answered before the first mistake."""
    wrong = (turn for turn, (reply, answer) in enumerate(zip(replies, answers, strict=True)) if reply != answer)
    return next(wrong, len(answers)) / len(answers)


def load_environment(**settings: Any) -> Any:
    from inflight_rl.env import Env

    race = Race(**settings)
    tool = Tool(race)

    async def rollout(example: dict[str, Any], policy: Any) -> dict[str, Any]:
        messages = example["prompt"]
        replies = [await policy.chat(messages)]
        for question in example["later"]:
            messages += [replies[-1].message, await tool.fetch(question)]
            replies.append(await policy.chat(messages))
        return {"replies": [reply.text for reply in replies]}

    return Env(examples(race.turns)[0], rollout=rollout, rewards=[reward])
