"""Write a Python function. It is run in a sandbox, and must pass every hidden test."""

import json
import re
import zlib
from random import Random
from typing import Any

import verifiers as vf
from datasets import Dataset

from tested_code.exercises import draw_exercise
from tested_code.sandbox import Sandbox

QUESTION = """Write a Python function `solve(numbers)`. It takes a list of integers, which may be empty, and does this:

{listed}

For example, `solve({numbers})` returns `{result}`. Use only the standard library, and end with the code in a \
```python block."""
MOST_EXERCISES = 20_000


def last_code_block(completion: list[Any]) -> str | None:
    blocks = re.findall(r"```(\w*)[ \t]*\n(.*?)```", completion[-1]["content"], re.DOTALL)
    return next((code for language, code in reversed(blocks) if language in ("python", "python3", "py", "")), None)


def draw_rows(steps: int, seed: int, train: int, held_out: int) -> list[list[dict[str, str]]]:
    rng = Random(seed)
    sides: tuple[dict[str, dict[str, str]], ...] = ({}, {})
    while len(sides[0]) < train or len(sides[1]) < held_out:
        listed, ((numbers, result), *tests) = draw_exercise(rng, steps)
        if len({str(expected) for _, expected in tests}) > 3:  # or a function that ignores its input might pass
            row = {"question": QUESTION.format(listed=listed, numbers=numbers, result=result)}
            # By its text, so that no seed trains on an exercise that another holds out.
            sides[zlib.crc32(listed.encode()) % 10 == 0].setdefault(listed, {**row, "answer": json.dumps(tests)})
    return [list(side.values())[:most] for side, most in zip(sides, (train, held_out), strict=True)]


def load_environment(
    steps: int = 3, seed: int = 0, train: int = 2000, held_out: int = 200, cpu_s: int = 2, memory_mib: int = 256
) -> vf.Environment:
    """`steps` is how many things the function does before it works out its result."""
    if not 2 <= steps <= 8:
        raise ValueError("steps must be from 2 to 8")
    if not (0 < train <= MOST_EXERCISES and 0 <= held_out <= MOST_EXERCISES // 10):
        raise ValueError(f"train must be from 1 to {MOST_EXERCISES}, and held_out from 0 to {MOST_EXERCISES // 10}")
    if not (isinstance(cpu_s, int) and isinstance(memory_mib, int) and cpu_s >= 1 and memory_mib >= 64):
        raise ValueError("cpu_s must be a whole number from 1, and memory_mib one from 64")
    sandbox = Sandbox(cpu_s, memory_mib)

    async def all_passed(completion: list[Any], answer: str, state: dict[str, Any]) -> float:
        tests, source = json.loads(answer), last_code_block(completion)
        results = await sandbox.call(source, "solve", [[numbers] for numbers, _ in tests]) if source else []
        passed = sum(got == json.dumps(wanted) for got, (_, wanted) in zip(results, tests, strict=False))
        state["share_passed"] = passed / len(tests)
        return float(passed == len(tests))

    async def share_passed(state: dict[str, Any]) -> float:
        return float(state["share_passed"])

    training, evaluation = draw_rows(steps, seed, train, held_out)
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(training),
        eval_dataset=Dataset.from_list(evaluation) if evaluation else None,
        rubric=vf.Rubric(funcs=[all_passed, share_passed], weights=[1.0, 0.0]),
        separate_reasoning=True,
    )
