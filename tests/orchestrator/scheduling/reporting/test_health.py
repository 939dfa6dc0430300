"""Invented groups go through the real advantages and metrics, and the checks read the rows that come out."""

import random

import pytest
from loguru import logger

from contracts.config import Config
from contracts.records import Group, Rollout
from contracts.store.batches import Seal
from contracts.store.edits import Edit
from orchestrator.scheduling.advantages import assign_advantages
from orchestrator.scheduling.reporting.batch import batch_metrics
from orchestrator.scheduling.reporting.health import Health
from orchestrator.scheduling.reporting.progress import ProgressPrinter, step_line
from testkit.runs import merged
from testkit.watched import add_evaluation, edit_code, new_run

pytestmark = pytest.mark.quick

TEACHER = {"url": "http://127.0.0.1:1/v1"}


def settings(envs=("a",), algorithm=None, **env_keys):
    listed = [{"id": "qa", "name": name, **env_keys} for name in envs]
    orchestrator = {"rollouts_per_example": 4, "sampling": {"max_tokens": 7}, "env": listed}
    return {"orchestrator": orchestrator, "trainer": {"algorithm": algorithm or {}}}


def configured(*arguments, **keys):
    return Config.model_validate(merged({"output_dir": "run", "model": {"name": "m"}}, settings(*arguments, **keys)))


def rows(config, skills, steps, groups=4, truncated=0.0, counts=lambda step: {}, seed=0):
    """`skills` give each environment's chance of a reward, by step."""
    rng, envs = random.Random(seed), {env.label: env for env in config.orchestrator.env}

    def group(name, chance):
        rollouts = [
            Rollout(
                reward=float(rng.random() < chance),
                truncated=rng.random() < truncated,
                completion_tokens=rng.randint(1, 7),
                start_version=0,
                end_version=0,
            )
            for _ in range(config.orchestrator.group_size(envs[name]))
        ]
        ids = {"group_id": 0, "example_id": 0, "lineage": "", "version": 0}
        return Group(**ids, env=name, rollouts=rollouts, distill_weight=float(bool(envs[name].teacher)))

    for step in range(1, steps + 1):
        batch = [group(name, skill(step)) for name, skill in skills.items() for _ in range(groups)]
        assign_advantages(batch, config)
        own = {"rollouts_scored": 4 * groups, "set_aside": 0, "epoch": 0, "pool_normal": 50, "pool_failing": 0}
        measured = {"env": {name: own | counts(step).get(name, {}) for name in envs}}
        yield {"step": step, "grad_norm": 1.0, **batch_metrics(step, batch, measured)}


def first_seen(config, history):
    """The step at which each problem was first named, and the health at the end."""
    health, seen = Health(config), {}
    for row in history:
        health.add(row)
        for problem in health.problems():
            seen.setdefault((problem.name, problem.env), row["step"])
    return seen, health


def always(chance):
    return lambda step: chance


def raw_rewards(rewards, group):
    return rewards


def no_advantage(rewards, group):
    return [0.0] * len(rewards)


# The config, the chance of a reward, the share truncated, and the key or command that the advice must name.
DEAD_STARTS = {
    "truncated": (configured(), 0, 1, "sampling.max_tokens (now 7)"),
    "too hard": (configured(), 0, 0, "easier examples"),
    "too easy": (configured(), 1, 0, "too easy"),
    "masked": (configured(algorithm={"mask_truncated": True}), 0.5, 1, "mask_truncated"),
    "a teacher, masked": (configured(algorithm={"mask_truncated": True}, teacher=TEACHER), 0, 1, "mask_truncated"),
    "only a length penalty": (configured(algorithm={"length_penalty": 0.01}), 0, 0, "length penalty"),
    "groups of one": (configured(rollouts_per_example=1), 0.5, 0, "rollouts_per_example to 2"),
    "own advantage": (configured(algorithm={"advantage": f"{__name__}:no_advantage"}), 0.5, 0, "no_advantage"),
}


@pytest.mark.parametrize("groups", [1, 4, 64])
@pytest.mark.parametrize("name", DEAD_STARTS)
def test_a_dead_start_is_named_within_5_steps_with_its_remedy(name, groups):
    config, chance, truncated, remedy = DEAD_STARTS[name]
    seen, health = first_seen(config, rows(config, {"a": always(chance)}, 30, groups, truncated))
    assert seen == {("dead_start", "a"): 1 if groups == 64 else 5}
    [problem] = health.problems()
    assert (problem.step, problem.count, health.is_stalled) == (1, 30 * groups, True)
    assert remedy in problem.text


# The config, the chance of a reward, groups a step, and the share truncated.
HEALTHY = {
    "learning": (configured(), lambda step: 0.2 + step / 800, 4, 0),
    "one group a step": (configured(), always(0.3), 1, 0),
    "rare rewards": (configured(), always(0.08), 4, 0),
    "short replies by design": (configured(), always(0.5), 4, 1),
    "a few masked": (configured(algorithm={"mask_truncated": True}), always(0.5), 4, 0.2),
    "distillation alone": (configured(teacher=TEACHER, score=False, rollouts_per_example=1), always(0), 4, 1),
    "distillation, no reward yet": (configured(teacher=TEACHER), always(0), 4, 0),
    "no baseline": (
        configured(algorithm={"advantage": f"{__name__}:raw_rewards"}, rollouts_per_example=1),
        always(0.5),
        4,
        0,
    ),
    "solved, and getting shorter": (configured(algorithm={"length_penalty": 0.01}), lambda step: step / 20, 4, 0),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_nothing(name):
    config, skill, groups, truncated = HEALTHY[name]

    def now_and_then(step):
        return {"a": {"failures": step % 9 == 0, "filtered": step % 3 == 0, "evictions": 1}}

    for seed in range(3):
        seen, health = first_seen(config, rows(config, {"a": skill}, 400, groups, truncated, now_and_then, seed))
        assert (seen, health.is_stalled) == ({}, False)


@pytest.mark.parametrize(
    ("name", "skill", "by_step"),
    [
        ("dead_start", always(0), 5),
        ("collapsed", lambda step: 0.5 * (step <= 20), 30),
        ("solved", lambda step: 0.5 if step <= 20 else 1, 30),
        ("dead", lambda step: 0.5 * (step == 1), 11),
    ],
)
def test_one_environment_of_two_is_named_while_the_run_goes_on_learning(name, skill, by_step):
    config = configured(("a", "b"))
    seen, health = first_seen(config, rows(config, {"a": always(0.5), "b": skill}, 40))
    assert list(seen) == [(name, "b")]
    assert seen[name, "b"] <= by_step
    assert health.problems()[0].benign == (name == "solved")
    assert not health.is_stalled


def test_a_dry_spell_of_a_hard_environment_is_no_collapse():
    config = configured()
    seen, _ = first_seen(config, rows(config, {"a": lambda step: 0.03 * (step <= 100)}, 120))
    assert ("dead", "a") in seen
    assert ("collapsed", "a") not in seen


def test_a_lucky_group_does_not_hide_a_dead_run_and_a_recovery_ends_the_alarm():
    config = configured()
    lucky, mended = rows(config, {"a": always(0.002)}, 100), rows(config, {"a": lambda step: 0.5 * (step > 100)}, 104)
    history = list(lucky)
    assert 0 < sum(row["constant_share"] < 1 for row in history) < 8
    _, health = first_seen(config, history)
    assert health.is_stalled
    for row in list(mended)[100:]:
        health.add(row)
    assert [problem.over for problem in health.problems()] == [True]
    assert not health.is_stalled


def test_dynamic_sampling_that_never_fills_a_step_is_named():
    health = Health(configured(dynamic_sampling=True))
    [problem] = health.problems({"a": {"rollouts_scored": 4 * 40, "filtered": 40}})
    assert (problem.name, problem.step, problem.count) == ("all_filtered", 1, 40)
    assert health.problems({"a": {"rollouts_scored": 4 * 400, "filtered": 360}}) == []


def test_advantages_without_a_gradient_are_named():
    config = configured()
    seen, health = first_seen(config, (row | {"grad_norm": 0.0} for row in rows(config, {"a": always(0.5)}, 9)))
    assert (seen, health.is_stalled) == ({("no_gradient", None): 5}, True)


@pytest.mark.parametrize(
    ("name", "count", "counts"),
    [
        ("examples_lost", 7, lambda step: {"replaced": step <= 7}),
        ("examples_lost", 3, lambda step: {"replaced": step <= 6, "pool_failing": 3 * (step > 6)}),
        ("examples_too_long", 9, lambda step: {"pool_unusable": min(step, 9)}),
        ("failing", 40, lambda step: {"failures": 4}),
        ("timing_out", 40, lambda step: {"timeouts": 4, "timeout_penalties": 4}),
        (None, None, lambda step: {"replaced": step == 2, "epoch": step // 6}),
    ],
)
def test_what_is_kept_from_training_is_counted(name, count, counts):
    config = configured()
    _, health = first_seen(config, rows(config, {"a": always(0.5)}, 10, counts=lambda step: {"a": counts(step)}))
    assert [(each.name, each.count) for each in health.problems()] == [(name, count)] * bool(name)


@pytest.mark.parametrize("recorded", [True, False])
def test_an_environment_that_was_set_aside_is_named_until_it_is_back(recorded):
    def counts(step):
        failed = {"failures": 36, "replaced": 4, "rollouts_inflight": step == 1} if step <= 2 else {}
        return {"b": {"rollouts_scored": 0, "set_aside": 2 <= step <= 9, **failed} if step <= 9 else {}}

    config = configured(("a", "b"), on_failure="set_aside")
    history = list(rows(config, {"a": always(0.5)}, 10, counts=counts))
    for row in history * (not recorded):
        del row["env"]["b"]["set_aside"]
    _, health = first_seen(config, history[:9])
    [problem] = health.problems()
    assert (problem.name, problem.env, problem.step, problem.count, problem.over) == ("set_aside", "b", 2, 72, False)
    health.add(history[9])
    assert health.problems()[0].over


def test_an_older_run_is_judged_by_what_its_trainer_trained():
    config = configured(algorithm={"mask_truncated": True})
    history = list(rows(config, {"a": always(0.5)}, 6, truncated=1))
    for row in history:
        del row["env"]["a"]["zero_advantage_share"], row["env"]["a"]["max_reward"]
    assert first_seen(config, [row | {"train_env": {}} for row in history])[0] == {("dead_start", "a"): 5}


@pytest.fixture
def logged():
    lines = []
    sink = logger.add(lambda message: lines.append(message.record["level"].name), level="INFO")
    yield lines
    logger.remove(sink)


def train(folder, progress, history):
    for row in history:
        folder.metrics.append("orchestrator", row["step"], row)
        folder.weights.folder(row["step"]).mkdir(parents=True)
        progress.show_step(row["step"])


def test_the_log_says_it_once_and_a_resume_remembers_it_for_the_last_lines(tmp_path, logged, capsys):
    config, folder = new_run(tmp_path, max_steps=40, **settings())
    history = list(rows(config, {"a": lambda step: 0.5 * (step > 30)}, 40))
    logged.clear()
    train(folder, ProgressPrinter(folder, config), history[:28])
    assert logged == ["WARNING"]
    train(folder, resumed := ProgressPrinter(folder, config), history[28:30])
    resumed.show_summary(30)
    assert "120 groups in steps 1 to 30" in capsys.readouterr().out.partition("Finished")[2]
    train(folder, resumed, history[30:])
    assert logged == ["WARNING", "WARNING", "INFO"]
    resumed.show_summary(40)
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(("mended", "warnings"), [(True, 0), (False, 3)])
def test_a_resume_after_an_edit_warns_only_of_what_its_own_steps_show(tmp_path, logged, mended, warnings):
    def is_broken(step):
        return step <= 22 or not mended

    def counts(step):
        return {"a": {"pool_unusable": 1, "failures": 12}} if is_broken(step) else {}

    config, folder = new_run(tmp_path, max_steps=40, **settings())
    history = list(rows(config, {"a": lambda step: 0.5 * (not is_broken(step))}, 24, counts=counts))
    train(folder, ProgressPrinter(folder, config), history[:20])
    for step in (21, 22):  # made before the stop, and trained after it
        folder.batches.write_seal(Seal(step=step, chunks=0, groups=0))
    edit_code(folder, "a", 23)
    logged.clear()
    train(folder, resumed := ProgressPrinter(folder, config), history[20:22])
    assert logged == []
    train(folder, resumed, history[22:])
    assert logged == ["WARNING"] * warnings


def test_a_reward_that_was_scaled_down_is_not_held_to_its_old_best():
    config = configured()
    health = Health(config, [Edit(11, "a", "code", "")])
    for row in rows(config, {"a": lambda step: 0.5 if step <= 10 else 1}, 30):
        row["env"]["a"]["max_reward"] *= 10 if row["step"] <= 10 else 1
        health.add(row)
    assert [problem.name for problem in health.problems()] == ["solved"]


def test_the_last_lines_name_a_short_dead_run_and_what_its_evaluations_leave_out(tmp_path, capsys):
    config, folder = new_run(tmp_path, **settings())
    train(folder, progress := ProgressPrinter(folder, config), rows(config, {"a": always(0)}, 2))
    half = {"examples": 4, "failures": 4, "reward": 1.0}
    folder.metrics.append("eval", 0, {"eval": {"a": 1.0}, "eval_env": {"a": half}})
    folder.metrics.append("eval", 2, {"eval": {}, "eval_env": {"a": {"examples": 0, "failures": 8, "reward": None}}})
    progress.show_summary(2)
    lines = capsys.readouterr().out.splitlines()
    [held_out] = [line.split() for line in lines if line.startswith("a ")]
    assert (held_out[1:3], [word for word in held_out if "%" in word]) == (["1.000", "-"], ["50%", "100%"])
    assert len([line for line in lines if line.startswith("Warning")]) == 2

    folder.metrics.append("eval", 2, {"eval": {"a": 0.0}, "eval_env": {"a": half | {"failures": 0, "reward": 0.0}}})
    progress.show_summary(2)
    [warning] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert "8 groups in steps 1 to 2" in warning


def test_the_last_lines_say_which_held_out_rewards_lie_across_an_edit(tmp_path, capsys):
    config, folder = new_run(tmp_path, **settings(("a", "b")))
    edit_code(folder, "a", 3)
    for step in (0, 5):
        add_evaluation(folder, step, {"a": step, "b": step})
    ProgressPrinter(folder, config).show_summary(5)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "edit at step 3" in line] == ["a"]


def test_a_steps_reward_stands_with_the_share_of_groups_that_it_leaves_out():
    config = configured()
    [row] = rows(config, {"a": always(0.5)}, 1, groups=6, counts=lambda step: {"a": {"filtered": 1, "replaced": 1}})
    assert row["env"]["a"]["left_out_share"] == 0.25
    assert "25%" in step_line(config, row | {"filtered": 1, "replaced": 1})
