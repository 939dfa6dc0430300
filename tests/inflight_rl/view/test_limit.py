"""Runs whose limit is set by construction, and far from any other. They all run at once, since they only sleep."""

from contextlib import ExitStack

import pytest

from inflight_rl.view.follower import Follower
from inflight_rl.view.limit import steady_steps, usual_limit
from testkit.runs import Part
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer
from testkit.watched import config_without_a_model


def env(name, delay_s=0.0, **keys):
    return {"id": "testkit.envs.echo", "name": name, "args": {"delay_s": delay_s}, **keys}


# The limit and the words that must name its key; then seconds in the server and in the trainer, and [orchestrator].
RUNS = {
    "trainer": ("trainer", "trainer.ranks", 0, 1.0, {"max_staleness": 2}),
    "server": ("generation", "inference.urls", 0.5, 0, {"max_inflight_rollouts": 2, "max_staleness": 3}),
    "slow tools": (
        *("environments", "orchestrator.max_inflight_rollouts.", 0, 0),
        {"max_inflight_rollouts": 2, "max_staleness": 3, "env": [env("a", 0.5)]},
    ),
    "slots and bound": (
        *("environments", "max_inflight_rollouts and max_staleness together", 0, 0),
        {"max_inflight_rollouts": 4, "env": [env("fast"), env("slow", 1.5)]},
    ),
    "cap": (
        *("env_limit", "its max_inflight_rollouts, now 1", 0, 0),
        {"max_inflight_rollouts": 16, "env": [env("a", 0.25, max_inflight_rollouts=1, max_rollouts_per_s=100.0)]},
    ),
    "rate": (
        *("env_limit", "its max_rollouts_per_s, now 4", 0, 0),
        {"max_inflight_rollouts": 16, "env": [env("a", max_inflight_rollouts=8, max_rollouts_per_s=4.0)]},
    ),
    "bound": (
        *("staleness", 'those of "slow"', 0, 0),
        {"max_inflight_rollouts": 32, "env": [env("fast"), env("slow", 1.5)]},
    ),
    "synchronous": ("staleness", "take turns", 0.5, 0.4, {"max_staleness": 0}),
    "evaluation": (
        *("evaluation", "orchestrator.eval.interval", 0, 0),
        {"max_inflight_rollouts": 32, "eval": {"interval": 1, "num_examples": 1, "env": [env("slow", 0.9)]}},
    ),
}


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    """Three at a time, or the first would be measured while the last still take the cores to start."""
    names = list(RUNS)
    return {name: run for at in (0, 1, 2) for name, run in side_by_side(names[at::3], tmp_path_factory).items()}


def side_by_side(names, tmp_path_factory):
    with ExitStack() as stack:
        runs = {}
        for name in names:
            _, _, server_s, train_s, keys = RUNS[name]
            (server,) = stack.enter_context(sleeping_servers(sleep_s=server_s))
            orchestrator = {"batch_size": 4, "rollouts_per_example": 2, **keys}
            changes = {"max_steps": 1000, "orchestrator": orchestrator, "inference": {"urls": [server.url]}}
            config = config_without_a_model(tmp_path_factory.mktemp("limit"), **changes)
            folder = stack.enter_context(sleeping_trainer(config, train_s, last_step=9, poll_s=0.01))
            runs[name] = (folder, stack.enter_context(Part("orchestrator", config)))
        for folder, part in runs.values():
            part.until(lambda: folder.weights.newest() == 9)  # noqa: B023
        return {name: Follower(folder).poll(0) for name, (folder, _) in runs.items()}


@pytest.mark.parametrize("name", RUNS)
def test_the_limit_is_named_with_the_key_that_lifts_it(states, name):
    run, (wanted, words, *_) = states[name], RUNS[name]
    limit = usual_limit(run.config, steady_steps(run))
    assert limit.name == wanted, limit
    assert words in f"{limit.cause} {limit.help}"


def test_slow_reloads_are_told_from_slow_rollouts(states):
    run = states["bound"]
    rows = [row | {"publish_s": 2 * row["step_s"], "reload_s": 2.0} for row in steady_steps(run)]
    assert usual_limit(run.config, rows).name == "weights"
