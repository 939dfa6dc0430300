"""Images as a user meets them: in `qa`, from an agent, and in what the commands show."""

import json

import pytest

from contracts.store.folder import RunFolder
from inflight_common.images import part_url, url_bytes
from inflight_rl.report.transcripts import shown_group
from testkit.envs.pictures import noise
from testkit.runs import rl, rl_lines, write_config
from testkit.seeing_families import build_seeing

AGENT = """
import openai
from inflight_rl.env import Env, image

def rollout(example, policy):
    endpoint, url = policy.endpoint(), image(example["file"])["image_url"]["url"]
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    parts = [{"type": "input_text", "text": "<image> stays text"}, {"type": "input_image", "image_url": url}]
    return client.responses.create(model="m", input=[{"role": "user", "content": parts}]).output_text

def load_environment():
    return Env([{"file": "0.png"}] * 8, rollout=rollout, rewards=[lambda reply: len(reply)])
"""


@pytest.fixture
def questions(tmp_path):
    for index in range(4):
        noise(index, (200, 100)).save(tmp_path / f"{index}.png")
    (tmp_path / "questions.csv").write_text(
        "question,answer,picture\n" + "".join(f"what,a,{i}.png\n" for i in range(4))
    )
    return {"id": "qa", "args": {"path": str(tmp_path / "questions.csv"), "image_column": "picture"}}


def test_images_are_trained_on_stored_once_and_shown(questions, tmp_path):
    (tmp_path / "looker.py").write_text(AGENT)
    model, options = build_seeing("idefics3", tmp_path / "model"), {"image_options": {"do_image_splitting": False}}
    orchestrator = {"batch_size": 8, "max_staleness": 0, "env": [questions, {"id": "looker"}]}
    trainer = {"lora": {"rank": 2}, "algorithm": {"entropy_weight": 0.1, "kl_weight": 0.1}}
    config = write_config(tmp_path, model, model=options, orchestrator=orchestrator, trainer=trainer, max_steps=2)
    rl("train", config, cwd=tmp_path)
    assert [row["logprob_gap_max"] < 1e-3 for row in rl_lines("metrics", tmp_path / "run")] == [True] * 2

    files = [(tmp_path / f"{index}.png").read_bytes() for index in range(4)]
    for encoded in RunFolder.open(tmp_path / "run").batches.read_step(2):
        assert len(files[0]) < len(encoded.body) < 1.1 * len(files[0])
        assert encoded.group.rollouts[0].prompt_tokens < 70, "it was not split"
        shown = shown_group(2, encoded)
        assert (shown.prompt[0].images, len(shown.images)) == ([0], 1)
        assert "[image, 200 by 100 pixels]" in shown.prompt[0].text
    for row in rl_lines("rollouts", tmp_path / "run"):
        (url,) = filter(None, map(part_url, row["messages"][0]["content"]))
        assert url_bytes(url) == files[row["example_id"] if row["env"] == "qa" else 0], json.dumps(row)[:200]


def test_a_check_names_a_blind_model(questions, tiny_model, tmp_path):
    result = rl("check", write_config(tmp_path, tiny_model, orchestrator={"env": [questions]}), check=False)
    assert (result.returncode != 0, "Traceback" in result.stderr) == (True, False)
    assert "can't be shown images: it has no tower" in result.stdout + result.stderr
