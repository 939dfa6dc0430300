"""Synchronous training, with the three parts started by hand and the orchestrator first."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from contracts.store.folder import RunFolder
from testkit.runs import Part, rl_lines, write_config
from testkit.tiny_model import CHAT_TEMPLATE

ECHO = "testkit.envs.echo"
TEMPERATURES = {"warm": 1.0, "cool": 0.6, "thinker": 8.0}  # the last so hot that its bytes are often no text


@pytest.fixture(scope="module")
def folder(tmp_path_factory, echo_model):
    path = tmp_path_factory.mktemp("exactness")
    envs = [
        {"id": ECHO, "name": name, "args": {"turns": 2}, "sampling": {"temperature": temperature}}
        for name, temperature in TEMPERATURES.items()
    ]
    envs[-1] |= {"id": "testkit.envs.thinker", "args": {}}
    stripping = CHAT_TEMPLATE.replace("message.content or ''", "(message.content or '').split('</think>')[-1]")
    (path / "template.jinja").write_text(stripping)
    orchestrator = {"batch_size": 96, "rollouts_per_example": 16, "max_staleness": 0, "env": envs}
    keys = {"model": {"chat_template": str(path / "template.jinja")}, "keep": {"weights": "all"}}
    config = write_config(path, echo_model, max_steps=4, orchestrator=orchestrator, **keys)
    folder = RunFolder(path / "run")
    with Part("orchestrator", config) as orchestrator:
        orchestrator.until(folder.journal.is_dir)
        with Part("trainer", config) as trainer, Part("inference", config):
            assert "Finished after 4 steps" in orchestrator.finish()
            trainer.finish()
    return folder


@pytest.fixture(scope="module")
def rollouts(folder):
    return rl_lines("rollouts", folder.path, "--tokens")


def test_the_run_holds_ids_that_no_text_encodes_to_and_turns_whose_reasoning_was_stripped(rollouts, echo_model):
    """So the two tests below hold for these too."""
    tokenizer = AutoTokenizer.from_pretrained(echo_model)
    turns = [row["calls"] for row in rollouts if row["env"] == "thinker"]
    sampled = [call["completion_ids"] for calls in turns for call in calls]
    assert sum(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in sampled) > len(sampled) / 4
    for first, second in turns:
        assert tokenizer.decode(second["prompt_ids"][len(first["prompt_ids"]) :]).startswith("b<|im_end|>")


def test_the_trainers_log_probabilities_match_the_servers(folder):
    rows = folder.metrics.merged()
    assert len(rows) == 4
    for row in rows:
        assert row["max_staleness"] == 0
        assert row["logprob_gap_max"] < 1e-3
    for name in TEMPERATURES:  # a constant group is not computed, and so not compared
        assert any(row["env"][name]["constant_share"] < 1 for row in rows)


def test_both_match_a_plain_forward_pass_of_the_published_weights(folder, rollouts, echo_model):
    models = [AutoModelForCausalLM.from_pretrained(p) for p in (echo_model, *map(folder.weights.folder, (1, 2, 3)))]

    @torch.no_grad()
    def gap(version, call, temperature):
        ids, sampled = call["prompt_ids"] + call["completion_ids"], call["completion_ids"]
        logits = models[version](torch.tensor([ids])).logits[0, -len(sampled) - 1 : -1]
        plain = (logits / temperature).log_softmax(-1)[range(len(sampled)), sampled]
        return (plain - torch.tensor(call["logprobs"])).abs().max().item()

    gaps_to_older = []
    for row in rollouts:
        assert len(row["calls"]) == 2
        for call in row["calls"]:
            assert call["version"] == call["end_version"] == row["step"] - 1
            assert gap(call["version"], call, TEMPERATURES[row["env"]]) < 1e-3
        gaps_to_older.append(gap(0, row["calls"][0], TEMPERATURES[row["env"]]))
    assert max(gaps_to_older) > 0.01  # the weights moved enough for the check to tell versions apart
