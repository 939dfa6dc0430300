"""The verifiers environment of both sides. It does little, so that the cost of running it is what shows."""

import verifiers as vf
from datasets import Dataset


def says_the_answer(completion, answer):
    return float(completion[-1]["content"].endswith(answer))


def load_environment():
    rows = [{"question": f"Question {number}. " + "Think it over. " * 30, "answer": "yes"} for number in range(256)]
    return vf.SingleTurnEnv(dataset=Dataset.from_list(rows), rubric=vf.Rubric(funcs=[says_the_answer]))
