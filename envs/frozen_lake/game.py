"""The lake as a verifiers environment."""

from typing import Any

import verifiers as vf
from datasets import Dataset

from frozen_lake.lake import Lake


class LakeEnv(vf.MultiTurnEnv):  # type: ignore[misc]
    async def setup_state(self, state: dict[str, Any]) -> dict[str, Any]:
        state["lake"] = Lake(state["info"]["rows"])
        return state

    async def add_trajectory_step(self, state: dict[str, Any], step: dict[str, Any]) -> None:
        await super().add_trajectory_step(state, step)
        state["lake"].move(step["completion"][-1]["content"] or "")

    async def get_prompt_messages(self, state: dict[str, Any]) -> list[Any]:
        """The map says all that matters, and a small model learns far sooner without the earlier ones."""
        return [*state["prompt"][:-1], *await self.env_response([], state)]

    async def render_completion(self, state: dict[str, Any]) -> None:
        """The whole game, for transcripts."""
        turns = [message for step in state["trajectory"] for message in (step["prompt"][-1], *step["completion"])]
        state["completion"] = turns[1:]

    async def env_response(self, messages: list[Any], state: dict[str, Any], **_: Any) -> list[Any]:
        return [vf.UserMessage(content=state["lake"].picture())]

    @vf.stop  # type: ignore[untyped-decorator]
    async def game_over(self, state: dict[str, Any]) -> bool:
        return bool(state["lake"].ended) or len(state["trajectory"]) >= state["lake"].most_moves


async def crossed(state: dict[str, Any]) -> float:
    return float(state["lake"].won)


def build_environment(train: list[list[str]], held_out: list[list[str]], system_prompt: str) -> Any:
    has_levels = len(set(map(len, train))) > 1

    def dataset(maps: list[list[str]]) -> Any:
        lakes = zip(map(Lake, maps), maps, strict=True)
        return Dataset.from_list(
            [
                {
                    "prompt": lake.prompt(system_prompt),
                    "answer": lake.shortest_way(),
                    "info": {"rows": rows},
                    **({"difficulty": len(rows)} if has_levels else {}),
                }
                for lake, rows in lakes
            ]
        )

    return LakeEnv(
        dataset=dataset(train),
        eval_dataset=dataset(held_out) if held_out else None,
        rubric=vf.Rubric(funcs=[crossed]),
        separate_reasoning=True,
    )
