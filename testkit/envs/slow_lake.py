"""FrozenLake with waits, in which hard maps take longer. Its mirror image is a second game."""

import asyncio
import random

import frozen_lake
from frozen_lake.lake import MOVES, Lake, draw_maps

from inflight_rl.env import Env
from testkit.envs.lake import SIZE, crossed

HARD_HOLES, HARD_SLOWDOWN = 4, 4
# The mirrored game has its own names for the moves. With the same names, the warm-up never has to tell the games
# apart, and RL then learns one at the cost of the other.
_TO_COMPASS, _FROM_COMPASS = str.maketrans(MOVES, "wsen"), str.maketrans(f"wsen{MOVES}", f"{MOVES}????")


def is_hard(rows):
    return "".join(rows).count("H") >= HARD_HOLES


def load_environment(mirrored=False, move_s=0.0, held_out_hard=False):
    """Before each move it waits `move_s` at the median, and longer on a hard map."""

    def examples(maps):
        maps = [[row[::-1] for row in rows] if mirrored else rows for rows in maps]
        return [{"prompt": Lake(rows).prompt(""), "rows": rows, "answer": str(is_hard(rows))} for rows in maps]

    async def rollout(example, policy):
        lake = Lake(example["rows"])
        wait_s = move_s * random.lognormvariate(0, 0.5) * (HARD_SLOWDOWN if is_hard(example["rows"]) else 1)
        for _ in range(lake.most_moves):
            await asyncio.sleep(wait_s)
            move = (await policy.chat(lake.prompt(""))).text
            lake.move(move.translate(_FROM_COMPASS) if mirrored else move)
            if lake.ended:
                break
        return {"won": lake.won}

    held_out = [rows for rows in draw_maps(SIZE, 200, 0, True) if is_hard(rows) == held_out_hard]
    train = draw_maps(SIZE, 1000, 0, False)
    return Env(examples(train), held_out=examples(held_out), rollout=rollout, rewards=[crossed])


def demonstrations(**args):
    """The game's own, with every other one mirrored."""
    for index, row in enumerate(frozen_lake.demonstrations(**args)):
        if index % 2:
            picture, move = row["messages"]
            picture["content"] = "\n".join(line[::-1] for line in picture["content"].split())
            move["content"] = move["content"].translate(str.maketrans("LR", "RL")).translate(_TO_COMPASS)
        yield row
