"""`rl sft`, and `rl train` with a warm-up, as a user runs them."""

import json
import math
import signal

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import inflight_rl
from contracts.store.folder import RunFolder
from testkit.runs import Part, rl, rl_lines, write_config
from testkit.tiny_model import LETTERS
from tests.trainer.support import plain_logprobs


def write_demonstrations(folder, rows):
    (path := folder / "demonstrations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def chat(number):
    turns = [text for turn in range(1 + number % 3) for text in (f"q{number}.{turn}", "ab" * (1 + number % 4))]
    roles = ["user", "assistant"] * 3
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return {"messages": [{"role": "system", "content": "The same for all."}, *messages]}


def plain_loss(model, tokenizer, rows):
    """The mean over the assistant's tokens, one turn at a time."""
    logprobs = []
    for messages in (row["messages"] for row in rows):
        for turn in range(2, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            logprobs.append(
                plain_logprobs(model, prompt, tokenizer.encode(messages[turn]["content"] + "<|im_end|>"))[0]
            )
    return -torch.cat(logprobs).mean()


@pytest.mark.parametrize("ranks", [1, 2])
def test_its_steps_are_those_of_plain_transformers(tmp_path, tiny_model, ranks):
    rows = [chat(number) for number in range(14)]
    sft = {"path": write_demonstrations(tmp_path, [*rows, {"prompt": "q"}]), "batch_size": 6, "held_out": 2}
    trainer = {"ranks": ranks, "micro_batch_tokens": 150, "eps": 1e-4}
    result = rl("sft", write_config(tmp_path, tiny_model, sft=sft, orchestrator=None, trainer=trainer))
    assert "demonstrations.jsonl:15 is skipped" in result.stdout + result.stderr

    metrics, drawn = rl_lines("metrics", tmp_path / "run"), rl_lines("rollouts", tmp_path / "run")
    held_out = [row for line, row in enumerate(rows, 1) if line not in {each["example_id"] for each in drawn}]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
    assert len(held_out) == 2
    assert metrics[0]["held_out_loss_before"] == pytest.approx(plain_loss(model, tokenizer, held_out).item(), abs=1e-4)
    for step, row in enumerate(metrics, 1):
        loss = plain_loss(model, tokenizer, [rows[each["example_id"] - 1] for each in drawn if each["step"] == step])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (row["phase"], row["skipped_rows"]) == ("sft", 1)
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert metrics[-1]["held_out_loss"] == pytest.approx(plain_loss(model, tokenizer, held_out).item(), abs=1e-4)
    published = AutoModelForCausalLM.from_pretrained(tmp_path / "run/weights/step_3")
    torch.testing.assert_close(published.state_dict(), model.state_dict())


@pytest.mark.parametrize("verb", ["check", "examples"])
def test_commands_for_environments_do_not_pass_a_config_that_has_none(tmp_path, verb):
    sft = {"path": write_demonstrations(tmp_path, [chat(0)])}
    config = write_config(tmp_path, "", model={"name": None, "random": {}}, sft=sft, orchestrator=None)
    assert "the config has only [sft]" in rl(verb, config, check=False).stderr


def test_after_a_kill_a_stop_and_a_rewind_it_ends_in_the_same_weights(tmp_path, tiny_model):
    sft = {"path": write_demonstrations(tmp_path, map(chat, range(50))), "batch_size": 8, "schedule": "cosine"}
    keys = {"max_steps": 60, "orchestrator": None, "keep": {"batches": 1, "weights": 1}, "trainer": {"lora": {}}}
    config, folder = write_config(tmp_path, tiny_model, sft=sft, **keys), RunFolder(tmp_path / "run")
    for step, number, code in [(13, signal.SIGKILL, -signal.SIGKILL), (31, signal.SIGTERM, 130)]:
        with Part("rl", config) as run:
            run.until(lambda: folder.metrics.last_step("trainer") >= step)  # noqa: B023
            run.process.send_signal(number)
            run.finish(code)
    rl("sft", config)
    assert [row["step"] for row in rl_lines("metrics", folder.path)] == list(range(1, 61))
    assert folder.weights.versions() == [60]
    assert folder.batches.steps()[0] > 20
    resumed = load_file(folder.weights.folder(60) / "adapter_model.safetensors")

    rl("rewind", folder.path, "--step", 53)
    rl("sft", config)
    rl("sft", config, "--output_dir", tmp_path / "calm")
    for run in (folder.path, tmp_path / "calm"):
        torch.testing.assert_close(
            load_file(run / "weights/step_60/adapter_model.safetensors"), resumed, atol=0, rtol=0
        )
    rl("export", folder.path, tmp_path / "exported")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "exported").config.model_type == "llama"


def test_a_model_from_nothing_warms_up_and_goes_on_to_rl(tmp_path):
    rows = [{"prompt": letter, "completion": letter} for letter in LETTERS * 10]
    config = write_config(
        tmp_path,
        "",
        model={"name": None, "random": {"layers": 1, "hidden_size": 32}},
        sft={"path": write_demonstrations(tmp_path, rows), "steps": 25, "lr": 1e-2},
        max_steps=29,
        orchestrator={"eval": {"interval": 9, "rollouts_per_example": 8}},
        trainer={"lr": 1e-4, "schedule": "linear", "algorithm": {"kl_weight": 0.1, "reduction": "sequence"}},
    )
    rl("sft", config, "--max_steps", 12)
    rl("train", config, "--orchestrator.batch_size", 8)  # RL has not begun, so its settings are still free

    metrics = {row["step"]: row for row in rl_lines("metrics", tmp_path / "run")}
    assert [row["phase"] for row in metrics.values()] == ["sft"] * 26 + ["rl"] * 4
    evaluated = {step: row["eval"]["testkit.envs.echo"] for step, row in metrics.items() if "eval" in row}
    assert list(evaluated) == [0, 25, 27, 29]
    assert evaluated[0] < 0.1 < 0.2 < evaluated[25]
    assert [metrics[step]["lr"] for step in (1, 25, 26, 29)] == pytest.approx([1e-2, 1e-2 / 25, 1e-4, 1e-4 / 4])
    assert metrics[26]["logprob_gap"] < 1e-3
    # Each sequence counts alike, so the advantages cancel. A penalty towards the random model would be left over.
    assert math.isclose(metrics[26]["loss"], 0, abs_tol=1e-3)
    assert all(row["start_version"] >= 25 for row in rl_lines("rollouts", tmp_path / "run", "--step", "26:"))
    assert rl_lines("status", tmp_path / "run", "--json")[0]["step"] == 29

    # Its good rollouts seed another model, from Python.
    good = inflight_rl.Run(tmp_path / "run").demonstrations(tmp_path / "good.parquet")
    student = {"random": {"layers": 1, "hidden_size": 16}}
    rows = pd.read_parquet(good.path)
    seeded = inflight_rl.sft({"sft": {"lr": 1e-2}}, rows, model=student, output_dir=tmp_path / "seeded", max_steps=9)
    assert all(
        asked["content"] == said["content"][0] for asked, said in (each["messages"] for each in seeded.rollouts())
    )
    assert seeded.metrics[-1]["loss"] < seeded.metrics[0]["loss"] / 2

    refused = rl("train", config, "--orchestrator.batch_size", 8, "--sft.steps", 27, check=False)
    assert "has supervised steps up to step 25, and has begun RL" in refused.stderr
    assert "finished its warm-up at step 25" in rl("sft", config, "--orchestrator.batch_size", 8).stdout
    rl("fork", tmp_path / "run", tmp_path / "fork")
    refused = rl("train", config, "--output_dir", tmp_path / "fork", "--max_steps", 30, check=False)
    assert "Fork step 25, or set kl_weight = 0" in refused.stderr
