"""A verifiers environment with one tool. Brevity counts too, so that a model that never uses it gets a gradient."""

import random

import verifiers as vf
from datasets import Dataset


def multiply(a: int, b: int) -> str:
    """Multiply two numbers."""
    return str(a * b)


def correct(completion, answer):
    return float(answer in (completion[-1]["content"] or ""))


def brief(completion):
    return 1 / (1 + sum(len(message["content"] or "") for message in completion) / 100)


def load_environment():
    rng = random.Random(0)
    pairs = [(rng.randrange(2, 30), rng.randrange(2, 30)) for _ in range(200)]
    rows = Dataset.from_list([{"question": f"What is {a} times {b}?", "answer": str(a * b)} for a, b in pairs])
    return vf.ToolEnv(dataset=rows, tools=[multiply], rubric=vf.Rubric([correct, brief], weights=[1, 0.2]), max_turns=3)
