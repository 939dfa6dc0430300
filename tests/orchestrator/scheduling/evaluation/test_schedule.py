"""Evaluations beside training. A sleeping server's reply is the label of the weights that made it."""

import json

import pytest

from contracts.records import label_version
from inflight_rl import Run, evaluate
from testkit.messages import names
from testkit.runs import Part, rl
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer

ECHO = "testkit.envs.echo"
SLOW_EVAL = {"num_examples": 4, "env": [{"id": ECHO, "name": "slow", "args": {"turns": 3, "delay_s": 0.1}}]}


def transcripts(folder, step):
    return [json.loads(line) for line in (folder.evals / f"step_{step}.jsonl").read_text().splitlines()]


def versions_that_answered(folder, step):
    replies = [m["content"] for row in transcripts(folder, step) for m in row["messages"] if m["role"] == "assistant"]
    return {label_version(reply, folder.lineage) for reply in replies}


def run(config):
    with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
        return folder, orchestrator.finish()


@pytest.mark.parametrize("count", [1, 3])
def test_each_evaluation_comes_from_its_one_version(config_for, count):
    with sleeping_servers(count) as servers:
        orchestrator = {"eval": {**SLOW_EVAL, "interval": 3}}
        folder, _ = run(config_for(servers, max_steps=7, orchestrator=orchestrator, keep={"weights": 1}))
    assert [row["step"] for row in folder.metrics.merged() if "eval" in row] == [0, 3, 6, 7]
    for step in (0, 3, 6, 7):
        assert versions_that_answered(folder, step) == {step}
    assert folder.weights.versions()[-1] == 7
    assert len(folder.weights.versions()) <= count  # each server may still need one


def test_with_several_servers_training_goes_on_during_an_evaluation(config_for):
    evaluation = {"num_examples": 2, "env": [{"id": ECHO, "name": "slow", "args": {"delay_s": 600}}]}
    with sleeping_servers(3) as servers:
        config = config_for(servers, max_steps=9, orchestrator={"eval": evaluation})
        with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
            orchestrator.until(lambda: folder.weights.newest() == 9)
        assert sorted(server.state()["label"].endswith("-0") for server in servers) == [False, False, True]


def test_without_the_hold_no_update_waits_and_the_range_is_shown(config_for):
    evaluation = {"num_examples": 2, "hold_version": False}
    evaluation["env"] = [{"id": ECHO, "name": "slow", "args": {"turns": 3, "delay_s": 1.5}}]
    with sleeping_servers() as servers:
        folder, output = run(config_for(servers, orchestrator={"eval": evaluation}))
    answered = versions_that_answered(folder, 0)
    assert len(answered) > 1
    low, high = folder.metrics.merged()[0]["eval_env"]["slow"]["versions"]
    assert low <= min(answered) < max(answered) <= high
    assert f"versions {low} to {high}" in output


def test_an_evaluation_cut_short_by_a_kill_is_redone_at_its_version(config_for):
    with sleeping_servers(2) as servers:
        config = config_for(servers, max_steps=6, orchestrator={"eval": {**SLOW_EVAL, "interval": 3}})
        with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
            orchestrator.until(lambda: folder.weights.newest() >= 4)
        run(config)
    for step in (0, 3, 6):
        assert versions_that_answered(folder, step) == {step}


def test_evaluation_switched_on_at_a_resume_passes_over_versions_that_were_pruned(config_for):
    with sleeping_servers() as servers:
        run(config_for(servers, max_steps=7))
        folder, _ = run(config_for(servers, max_steps=8, orchestrator={"eval": {"interval": 2}}))
    assert [row["step"] for row in folder.metrics.merged() if "eval" in row] == [0, 6, 8]
    assert [versions_that_answered(folder, step) for step in (0, 6, 8)] == [{0}, {6}, {8}]


def test_a_last_evaluation_that_never_ends_is_named(config_for):
    hanging = {"id": ECHO, "name": "hanging", "args": {"faults": {"all": "hang"}}}
    with sleeping_servers() as servers:
        evaluation = {"num_examples": 1, "hold_version": False, "env": [hanging]}
        config = config_for(servers, max_steps=1, stall_timeout_s=12, orchestrator={"eval": evaluation})
        with sleeping_trainer(config), Part("orchestrator", config) as orchestrator:
            assert names(orchestrator.finish(code=1), "waiting", "evaluation", "step 0")


def test_failures_are_counted_apart_and_kept(config_for):
    evaluation = {"num_examples": 4, "env": [{"id": ECHO, "args": {"faults": {"1": "raise"}}}]}
    with sleeping_servers() as servers:
        folder, _ = run(config_for(servers, max_steps=1, orchestrator={"eval": evaluation}))
    result = folder.metrics.merged()[0]["eval_env"][ECHO]
    assert (result["examples"], result["failures"]) == (3, 1)
    assert "the environment broke" in transcripts(folder, 0)[-1]["failure"]


def test_timeouts_are_not_run_again_and_the_mean_stands_with_their_share(config_for, capsys):
    late = {"id": "tests.orchestrator.worker.faulty", "name": "late", "args": {"kind": "late", "times": 1}}
    with sleeping_servers() as servers:
        orchestrator = {"eval": {"num_examples": 4, "rollouts_per_example": 2, "env": [late]}}
        evaluation = evaluate(config_for(servers, orchestrator=orchestrator))
        assert servers[0].state()["calls"] == 8
    assert (evaluation.rewards, evaluation.left_out) == ({"late": 1}, {"late": 0.5})
    figures = evaluation.figures["late"]
    assert (figures["reward_floor"], figures["timeouts"], figures["pass_at"]["1"]) == (0.5, 4, 0.5)
    assert "50% left out" in capsys.readouterr().err
    lines = [json.loads(line) for line in evaluation.transcripts.read_text().splitlines()]
    assert [(line["answer"], "failure" in line) for line in lines] == [(a, b) for a in "abcd" for b in (False, True)]


def test_a_last_evaluation_in_which_everything_failed_is_an_error_and_runs_again(config_for):
    def config(**args):
        evaluation = {"num_examples": 2, "env": [{"id": ECHO, "name": "held", "args": args}]}
        return config_for(servers, max_steps=1, orchestrator={"eval": evaluation})

    with sleeping_servers() as servers:
        broken = config(faults={"all": "raise"})
        with sleeping_trainer(broken) as folder, Part("orchestrator", broken) as orchestrator:
            assert "step_1.jsonl" in orchestrator.finish(code=1)
        assert (Run(folder.path).evals[1], Run(folder.path).evals_left_out[1]) == ({}, {"held": 1})
        run(config())
    assert (Run(folder.path).evals[1], Run(folder.path).evals_left_out[1]) == ({"held": 0}, {"held": 0})
    assert versions_that_answered(folder, 1) == {1}


@pytest.mark.parametrize(("held_out", "rows"), [("[]", 4), ("rows[:1] + [{'prompt': 'new'}]", 1)])
def test_evaluating_on_training_rows_is_said(config_for, tmp_path, held_out, rows):
    (tmp_path / "leaky.py").write_text(
        "from testkit.envs.echo import Echo\n"
        "class load_environment(Echo):\n"
        "    def examples(self, held_out):\n"
        "        rows = super().examples(False)[:4]\n"
        f"        return {held_out} if held_out else rows\n"
    )
    with sleeping_servers() as servers:
        config = config_for(servers, orchestrator={"env": [{"id": "leaky"}]})
        assert names(rl("eval", config, cwd=tmp_path).stdout, f"{rows} of", "training rows")


def test_an_endpoint_that_is_not_there_is_named(config_for):
    with sleeping_servers() as servers:
        config = config_for([], inference={"start_timeout_s": 0.5})
    result = rl("eval", config, "--url", servers[0].url, check=False)
    assert result.returncode == 1
    assert f"{servers[0].url}: it can't be reached" in result.stderr
