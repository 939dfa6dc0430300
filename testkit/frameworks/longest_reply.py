"""A verifiers 0.3 environment with a group rubric: of a group's second replies, only the longest is rewarded."""

import verifiers as vf
from datasets import Dataset


class TwoTurns(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        if state["answer"] == "sandbox" and messages[-1].content == "x":
            raise vf.SandboxError("the sandbox is gone")
        return [vf.UserMessage(content="again")]


def longest(completions) -> list[float]:
    lengths = [len(completion[-1].content) if completion else 0 for completion in completions]
    return [float(length == max(lengths)) for length in lengths]


def load_environment():
    rows = Dataset.from_list([{"question": "speak", "answer": answer} for answer in ("fine", "sandbox")])
    return TwoTurns(dataset=rows, rubric=vf.Rubric(funcs=[longest]), max_turns=2)
