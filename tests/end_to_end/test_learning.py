"""One real run of `rl train` with the tiny model, stopped halfway and started again, and all that it left."""

import json
import shutil
import signal
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from contracts.store.folder import RunFolder
from testkit.runs import Part, rl_lines, write_config
from testkit.tiny_model import LETTERS

STEPS = 40


@pytest.fixture(scope="module")
def run(tmp_path_factory, echo_model):
    path = tmp_path_factory.mktemp("learning")
    envs = [
        {"id": "testkit.envs.echo", "name": "alone", "args": {"train": 400}},
        {"id": "testkit.envs.letters", "name": "grouped", "args": {"log": str(path / "scored.jsonl")}},
    ]
    orchestrator = {"batch_size": 64, "rollouts_per_example": 8, "max_staleness": 2, "env": envs}
    config = write_config(
        path,
        echo_model,
        max_steps=STEPS,
        orchestrator={**orchestrator, "eval": {"interval": 25, "num_examples": 16, "rollouts_per_example": 8}},
        checkpoint={"interval": 7},
    )
    folder = RunFolder(path / "run")
    with Part("rl", config) as first:
        first.until(lambda: folder.weights.newest() >= 17)
        first.process.send_signal(signal.SIGINT)
        first.finish(code=130)
    stopped_at = folder.weights.newest()
    with Part("rl", config) as second:
        output = second.finish()
    rollouts, metrics = rl_lines("rollouts", folder.path), rl_lines("metrics", folder.path)
    return SimpleNamespace(**locals())


def test_both_environments_are_learned(run):
    evaluations = {row["step"]: row["eval"] for row in run.metrics if "eval" in row}
    assert list(evaluations) == [0, 25, STEPS]
    for env in ("alone", "grouped"):
        assert evaluations[STEPS][env] >= evaluations[0][env] + 0.2, evaluations


def test_it_ends_with_before_and_after_and_a_model_that_loads(run):
    model = run.folder.weights.folder(STEPS)
    assert f"step {STEPS}/{STEPS}  reward" in run.output
    assert "before   after" in run.output
    assert f"The model is in {model}" in run.output
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": letter}] for letter in LETTERS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    best = AutoModelForCausalLM.from_pretrained(model)(**prompts).logits[:, -1].argmax(-1)
    assert sum(tokenizer.decode(token) == letter for token, letter in zip(best, LETTERS, strict=True)) >= 2


def test_the_resumed_run_has_each_step_and_each_example_once(run):
    assert run.stopped_at < STEPS
    assert [row["step"] for row in run.metrics] == list(range(STEPS + 1))
    shares = Counter((row["step"], row["env"]) for row in run.rollouts)
    assert (len(shares), set(shares.values())) == (2 * STEPS, {32})
    assert set(Counter((row["env"], row["example_id"]) for row in run.rollouts).values()) == {8}
    assert max(row["step"] - 1 - row["start_version"] for row in run.rollouts) in (1, 2)
    assert run.folder.weights.versions() == [STEPS - 1, STEPS]


def test_a_group_rubric_sees_exactly_its_group_once(run):
    seen = [json.loads(line) for line in (run.path / "scored.jsonl").read_text().splitlines()]
    assert set(Counter(serial for group in seen for _, serial in group).values()) == {1}
    trained = {}
    for row in run.rollouts:
        if row["env"] == "grouped":
            trained.setdefault(row["group_id"], []).append([row["example_id"], row["components"]["serial"]])
    assert len(trained) == 4 * STEPS
    assert all(len(group) == 8 and group in seen for group in trained.values())


def test_an_advantage_is_the_reward_less_its_groups_mean(run):
    totals = Counter()
    for row in run.rollouts:
        totals[row["group_id"]] += row["reward"]
    for row in run.rollouts:
        assert row["advantage"] == pytest.approx(row["reward"] - totals[row["group_id"]] / 8, abs=1e-9)


def test_the_batches_alone_repeat_the_run(run, tmp_path):
    shutil.copytree(run.folder.batches.path, tmp_path / "batches")
    with Part("trainer", run.config, "--output_dir", tmp_path) as trainer:
        trainer.finish()
    original, repeated = (load_file(p / f"weights/step_{STEPS}/model.safetensors") for p in (run.folder.path, tmp_path))
    torch.testing.assert_close(repeated, original, rtol=0, atol=0)


def test_rl_eval_evaluates_published_weights_with_no_trainer(run):
    only_one = ["--orchestrator.eval.env", '[{id = "testkit.envs.echo"}]']
    settings = ["--orchestrator.eval.rollouts_per_example", 4, "--transcripts", run.path / "eval.jsonl"]
    [row] = rl_lines("eval", run.config, "--json", "--step", STEPS - 1, *only_one, *settings)
    assert (row["step"], row["examples"], row["failures"]) == (STEPS - 1, 16, 0)
    assert row["pass_at"]["4"] >= row["reward"] > 0.45
    assert len((run.path / "eval.jsonl").read_text().splitlines()) == 64
