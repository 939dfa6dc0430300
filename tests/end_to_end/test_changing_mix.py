"""A schedule, the step that rollouts read, and users' own settings, through a kill."""

import pytest

from contracts.store.folder import RunFolder
from testkit.runs import Part, rl, rl_lines, trained_groups, write_config

MINE = """
from inflight_rl.env import Env


async def rollout(example, policy):
    await policy.chat(example["prompt"])
    return {"seen": policy.step + 100 * policy.evaluation}


def load_environment():
    return Env(["a", "b", "c"], held_out=["d"], rollout=rollout, rewards={"seen": lambda seen: seen})


def first_only(rewards, group, size):
    return [size] + [0] * (len(rewards) - 1)


def flat(tokens, settings, *, level):
    return level + 0 * tokens.logprobs
"""


def test_the_mix_follows_its_schedule_and_users_code_gets_its_step_and_settings(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    weights = {"early": [[2, 4], [6, 0]], "late": [[2, 0], [6, 4]], "never": 0}
    envs = [{"id": "mine", "name": name, "weight": weight} for name, weight in weights.items()]
    own = {"advantage": "mine:first_only", "advantage_args": {"size": 0.75}}
    own |= {"loss": "mine:flat", "loss_args": {"level": 2.5}}
    orchestrator = {"env": envs, "policy": "in_order", "eval": {"interval": 7}}
    config = write_config(tmp_path, tiny_model, max_steps=7, orchestrator=orchestrator, trainer={"algorithm": own})
    folder = RunFolder(tmp_path / "run")
    with Part("rl", config) as training:
        training.until(lambda: folder.batches.is_sealed(2))
    rl("train", config)

    rows = rl_lines("metrics", folder.path)
    assert [row["env"]["early"]["share"] for row in rows[1:]] == [1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert [row["env"]["never"]["share"] for row in rows[1:]] == [0] * 7
    assert [row["reward"] for row in rows[1:]] == list(range(1, 8))
    assert [rows[step]["eval"] for step in (0, 7)] == [dict.fromkeys(weights, seen) for seen in (100, 107)]
    assert [row["loss"] for row in rows[1:]] == pytest.approx([2.5] * 7)
    assert [each.advantage for each in trained_groups(folder)[7][0].rollouts] == [0.75, 0, 0, 0]


LEVELS = """
from collections import Counter

from inflight_rl.env import ByLevel, Env

played = Counter()


async def rollout(example, policy):
    await policy.chat(example["prompt"])
    played[text := example["prompt"][0]["content"]] += 1
    return {"step": policy.step, "luck": played[text] % 2}


def load_environment(rising):
    def reward(difficulty, step, luck):
        return rising * step + (difficulty == 2) * luck

    rows = ByLevel(lambda level, rng: f"{level} {rng.random():.3f}", levels=[1, 2, 3, 4], count=400)
    return Env(rows, held_out=[{"prompt": "a", "difficulty": 1}], rollout=rollout, rewards=reward)
"""


def test_a_curriculum_moves_shares_and_levels_through_a_kill(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "levels.py").write_text(LEVELS)
    envs = [{"id": "levels", "name": name, "args": {"rising": name == "rising"}} for name in ("rising", "flat")]
    orchestrator = {"env": envs, "curriculum": {}, "batch_size": 32, "rollouts_per_example": 2, "eval": {}}
    config = write_config(tmp_path, tiny_model, max_steps=14, orchestrator=orchestrator)
    folder = RunFolder(tmp_path / "run")
    with Part("rl", config) as training:
        training.until(lambda: folder.batches.is_sealed(6))
    rl("train", config)

    rows = rl_lines("metrics", folder.path)
    first, last = rows[1]["env"]["rising"], rows[-1]["env"]["rising"]
    assert (first["share"], len(first["levels"]) > 2) == (0.5, True)
    assert last["share"] > 0.6
    assert last["progress_z"] > 3
    late = [group for step in range(8, 15) for group in trained_groups(folder)[step] if group.env == "flat"]
    assert all(group.level == group.example_id % 4 + 1 for group in late)
    assert sum(group.level == 2 for group in late) > 0.4 * len(late)
    assert rows[-1]["eval"] == {"rising": 14, "flat": 0}
