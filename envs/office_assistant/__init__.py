"""Tool use: run errands in a calendar, a mailbox and a task list. Only the office's final state is scored."""

import json
import zlib
from random import Random
from typing import Any

import verifiers as vf
from datasets import Dataset

from office_assistant.errands import ERRANDS, draw_office
from office_assistant.office import TOOLS, outcome

SYSTEM_PROMPT = (
    "You are an office assistant. Use the tools to do what is asked, in the order given, and change nothing else. "
    "When you have finished, say so."
)


class OfficeEnv(vf.StatefulToolEnv):  # type: ignore[misc]
    async def setup_state(self, state: dict[str, Any]) -> dict[str, Any]:
        state["office"] = json.loads(state["info"]["office"])
        return state

    def update_tool_args(
        self, tool_name: str, tool_args: dict[str, Any], messages: list[Any], state: dict[str, Any], **_: Any
    ) -> dict[str, Any]:
        return {**tool_args, "office": state["office"]}


async def done_as_asked(state: dict[str, Any], answer: str) -> float:
    return float(outcome(state["office"]) == json.loads(answer))


def load_environment(
    errands: int = 1, max_turns: int = 16, seed: int = 0, train: int = 2000, held_out: int = 200
) -> vf.Environment:
    """`errands` is how many things one request asks for."""
    if not 1 <= errands <= len(ERRANDS) or train < 1 or held_out < 0:
        raise ValueError(f"errands must be from 1 to {len(ERRANDS)}, train positive, and held_out not negative")
    rng = Random(seed)
    training: list[dict[str, Any]] = []
    evaluation: list[dict[str, Any]] = []
    while len(training) < train or len(evaluation) < held_out:
        office = draw_office(rng)
        before, untouched = json.dumps(office), json.dumps(outcome(office))
        request = " ".join(errand(rng, office) for errand in rng.sample(ERRANDS, errands))
        row = {"question": request, "answer": json.dumps(outcome(office)), "info": {"office": before}}
        if row["answer"] != untouched:  # one errand may undo another
            # By its text, so that no seed trains on a request that another holds out.
            (training if zlib.crc32(request.encode()) % 10 else evaluation).append(row)
    env = OfficeEnv(
        dataset=Dataset.from_list(training[:train]),
        eval_dataset=Dataset.from_list(evaluation[:held_out]) if held_out else None,
        system_prompt=SYSTEM_PROMPT,
        rubric=vf.Rubric(funcs=[done_as_asked]),
        separate_reasoning=True,
        max_turns=max_turns,
    )
    for tool in TOOLS:
        env.add_tool(tool, args_to_skip=["office"])
    return env
