"""What every arm of a race trains on. It needs only the standard library, so that peers can import it."""

import asyncio
import random
from dataclasses import dataclass
from itertools import combinations
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 4
Message = dict[str, str]

_TRAIN, _HELD_OUT = 1000, 32
_WORDS = (  # noqa: SIM905
    "apple bird boat book bread chair cloud coin desk door fish flag gate gold hand horse house king lake leaf milk "
    "moon rain ring river road rock salt ship snow star stone table tree wall wind"
).split()


@dataclass(frozen=True)
class Race:
    """With several turns, a slow tool fetches each further question."""

    steps: int
    threshold: float
    lr: float
    task: str = "larger number"
    batch_size: int = 32
    group_size: int = 8
    turns: int = 1
    tool_median_s: float = 0.0
    seed: int = 0


def _larger_number(rng: random.Random, count: int) -> tuple[str, list[tuple[str, str]]]:
    pairs = [rng.sample(pair, 2) for pair in rng.sample(list(combinations(range(10, 100), 2)), count)]
    return "Answer with a number.", [(f"Which is larger, {a} or {b}?", str(max(a, b))) for a, b in [(3, 8), *pairs]]


def _last_word(rng: random.Random, count: int) -> tuple[str, list[tuple[str, str]]]:
    triples = [rng.sample(each, 3) for each in rng.sample(list(combinations(_WORDS, 3)), count)]
    triples.insert(0, ["red", "cup", "sun"])
    return "Answer with one word.", [(f"What is the last word of: {' '.join(each)}", each[-1]) for each in triples]


# Each gives an instruction, and questions with their answers. The first is a worked example.
_TASKS = {"larger number": _larger_number, "last word": _last_word}


def examples(task: str, turns: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """To train on, and held out. No question is in both, in any order of its numbers or words."""
    instruction, (worked, *asked) = _TASKS[task](random.Random(0), (_TRAIN + _HELD_OUT) * turns)
    roles = ("system", "user", "assistant")
    opening = [{"role": role, "content": text} for role, text in zip(roles, (instruction, *worked), strict=True)]
    rows = []
    for start in range(0, len(asked), turns):
        questions, answers = zip(*asked[start : start + turns], strict=True)
        first, *later = ({"role": "user", "content": question} for question in questions)
        rows.append({"prompt": [*opening, first], "later": later, "answers": list(answers)})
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

    return Env(examples(race.task, race.turns)[0], rollout=rollout, rewards=[reward])
