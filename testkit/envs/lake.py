"""The shipped `frozen-lake`, for a GPU host that lacks verifiers."""

from frozen_lake.lake import Lake, draw_maps

from inflight_rl.env import Env

SIZE = 4


def crossed(won):
    return float(won)


def load_environment(system_prompt, held_out, seed=0):
    def examples(count, side):
        maps = draw_maps(SIZE, count, seed, side)
        return [{"prompt": Lake(rows).prompt(system_prompt), "rows": rows} for rows in maps]

    async def rollout(example, policy):
        lake = Lake(example["rows"])
        for _ in range(lake.most_moves):
            lake.move((await policy.chat(lake.prompt(system_prompt))).text)
            if lake.ended:
                break
        return {"won": lake.won}

    return Env(examples(1000, False), held_out=examples(held_out, True), rollout=rollout, rewards=[crossed])
