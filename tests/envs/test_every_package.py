import ast
from collections import Counter
from functools import cache

import pytest

from orchestrator.worker.envs import discovery
from testkit import ROOT
from tests.envs.support import play, question

GAMES_WITH_ROLES = {"kuhn_poker", "textarena_games"}  # they have no questions, and need our own interface
PACKAGES = sorted({path.parent.name for path in (ROOT / "envs").glob("*/__init__.py")} - GAMES_WITH_ROLES)
# How an answer is given, and the most that one reply to every question may earn.
REPLIES = {
    "frozen_lake": ("{}", 0),
    "larger_number": ("{}", 0.1),
    "last_word_duel": ("{}", 0.1),
    "word_recall": ("{}", 0.15),
    "math_problems": ("\\boxed{{{}}}", 0.05),
    "reasoning_gym_tasks": ("<answer>{}</answer>", 0.15),
    "office_assistant": ("Done: {}", 0),
    "tested_code": ("```python\ndef solve(numbers): return {}[0][1]\n```", 0),
}
pytestmark = [pytest.mark.usefixtures("bubblewrap", "reasoning_gym"), pytest.mark.parametrize("package", PACKAGES)]


def load(package, seed):
    size = {"size": 5} if package == "frozen_lake" else {}  # of size 4 there are so few maps that seeds share many
    return discovery.load(package, {"seed": seed, "train": 200, "held_out": 40, **size})


loaded = cache(load)


def questions(env, held_out):
    return [question(example) for example in env.examples(held_out)]


def test_a_seed_fixes_the_examples(package):
    first, again, other = loaded(package, 0), load(package, 0), loaded(package, 1)
    for held_out in (False, True):
        assert list(first.examples(held_out)) == list(again.examples(held_out))
        assert len(set(questions(first, held_out)) & set(questions(other, held_out))) < 40


def test_no_held_out_question_is_trained_on(package):
    train, held_out = questions(loaded(package, 0), False), questions(loaded(package, 0), True)
    assert (len(train), len(held_out)) == (200, 40)
    assert not set(train) & set(held_out)


@pytest.mark.anyio
async def test_no_constant_reply_scores_well(package):
    env, (template, most) = loaded(package, 0), REPLIES[package]
    commonest = Counter(example["answer"] for example in env.examples(False)).most_common(1)[0][0]
    reply = template.format(commonest.split()[0] if package == "word_recall" else commonest)
    scores = [await play(env, example, reply) for example in env.examples(True)]
    rewards = [score.components[env.eval_metric] if env.eval_metric else score.reward for score in scores]
    assert sum(rewards) / len(rewards) <= most


def test_it_imports_nothing_of_ours(package):
    for path in (ROOT / "envs" / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                ours = {"contracts", "orchestrator", "trainer", "inference", "inflight_rl", *PACKAGES} - {package}
                assert not ours & {name.partition(".")[0] for name in names}, path
