"""Puzzles from the reasoning-gym package, each scored by its own task's grader."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from random import Random
from typing import Any

from reasoning_gym.utils import SYSTEM_PROMPTS

from reasoning_gym_tasks.calculator import SCHEMA, calculate
from reasoning_gym_tasks.levels import Levels
from reasoning_gym_tasks.puzzles import Tasks, draw_puzzles

DEFAULT_TASKS = ("chain_sum", "gcd", "knights_knaves", "leg_counting", "prime_factorization", "word_sorting")
SYSTEM_PROMPT: str = SYSTEM_PROMPTS["simple"]


def load_environment(
    tasks: Tasks = DEFAULT_TASKS,
    seed: int = 0,
    train: int = 5000,
    held_out: int = 300,
    allow_eval: bool = False,
    system_prompt: str = SYSTEM_PROMPT,
    calculator_calls: int = 0,
    levels: Levels | None = None,
) -> Any:
    """`tasks` names reasoning-gym's tasks, or maps each name to its settings."""
    import verifiers as vf  # not at the top, since the trainer imports this module for `demonstrations`
    from datasets import Dataset

    drawn = draw_puzzles(tasks, seed, train, held_out, allow_eval, levels)
    puzzles = {each.entry["question"]: each for each in drawn}
    rows: tuple[list[dict[str, Any]], ...] = ([], [])
    for question, puzzle in puzzles.items():
        row = {"prompt": _prompt(system_prompt, question), "answer": str(puzzle.entry["answer"] or "")}
        rows[puzzle.held_out].append({**row, "difficulty": puzzle.level} if levels else row)

    def solved(prompt: list[Any], completion: list[Any]) -> float:
        return puzzles[prompt[-1]["content"]].score(completion[-1]["content"] or "")

    parts = {
        "dataset": Dataset.from_list(rows[0]),
        "eval_dataset": Dataset.from_list(rows[1]) if held_out else None,
        "rubric": vf.Rubric(funcs=[solved]),
        "separate_reasoning": True,
    }
    if not calculator_calls:
        return vf.SingleTurnEnv(**parts)
    env = vf.ToolEnv(tools=[calculate], max_turns=calculator_calls + 1, **parts)
    env.tool_defs = [vf.Tool(**SCHEMA["function"])]  # as the demonstrations show it
    return env


def demonstrations(
    tasks: Tasks = DEFAULT_TASKS,
    seed: int = 0,
    count: int | Mapping[str, int] = 5000,
    system_prompt: str = SYSTEM_PROMPT,
    calculator: float = 0,
) -> Iterator[dict[str, Any]]:
    """The tasks' own answers, for `sft.function`. No question that any seed holds out is among them.

    `calculator` is the share of rows that have the tool do the arithmetic. Above 0, all of them offer it.
    """
    if not 0 <= calculator <= 1:
        raise ValueError(f"calculator is a share of the rows, from 0 to 1, not {calculator}")
    if isinstance(count, Mapping):
        parts: list[tuple[Tasks, int]] = [
            ({name: tasks[name]} if isinstance(tasks, Mapping) else name, each) for name, each in count.items()
        ]
    else:
        parts = [(tasks, count)]
    entries = (puzzle.entry for some, each in parts for puzzle in draw_puzzles(some, seed, each, 0, True))
    chance = Random(seed)
    for entry in entries:
        messages = _prompt(system_prompt, entry["question"])
        if chance.random() < calculator:
            if not (expression := entry["metadata"].get("expression")):
                raise ValueError(f"{entry['metadata']['source_dataset']} has no expression to give a calculator")
            call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
            messages += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": calculate(expression)},
            ]
        work = "" if calculator or entry["metadata"]["source_dataset"] != "chain_sum" else _running_totals(entry)
        messages.append({"role": "assistant", "content": f"{work}<answer>{entry['answer']}</answer>"})
        yield {"messages": messages, "tools": [SCHEMA] if calculator else []}


def _running_totals(entry: dict[str, Any]) -> str:
    """A chain sum's working. With terms of one digit, each total is as wide as its term in the question."""
    terms = entry["metadata"]["expression"].replace("+ ", "+").replace("- ", "-").replace("--", "").replace("+-", "-")
    return "".join(f"{total:+03d} " for total in accumulate(map(int, terms.split())))


def _prompt(system_prompt: str, question: str) -> list[dict[str, Any]]:
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [*system, {"role": "user", "content": question}]
