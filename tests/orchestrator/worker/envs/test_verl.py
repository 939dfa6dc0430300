"""Data sets in verl's layout, and reward functions with its signature."""

import io
import sys

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from contracts.config import load_config
from inflight_common.errors import ConfigError
from orchestrator.worker.envs import discovery
from testkit.runs import rl, rl_lines

pytestmark = pytest.mark.anyio
REWARDS = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = solution_str == ground_truth
    return {"score": 2 * right - 1 + bonus, "acc": right, "index": extra_info["index"], "pred": data_source}

async def plain(solution_str, **rest):
    return len(solution_str)

def nameless(**rest):
    return {"acc": 1}

def of_a_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return []
"""


def write(path, **changes):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{number} + 1?"}],
            "reward_model": {"style": "rule", "ground_truth": str(number + 1)},
            "extra_info": {"index": number},
            **changes,
        }
        for number in range(4)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("train.parquet")
    (tmp_path / "verls_rewards.py").write_text(REWARDS)
    yield
    sys.modules.pop("verls_rewards", None)


def load(**args):
    return discovery.load("verl", {"path": "train.parquet", **args})


async def test_a_dicts_score_is_the_reward_and_its_other_numbers_are_metrics(table):
    played = table(load(compute_score="verls_rewards.py", reward_kwargs={"bonus": 0.5}), ["3"])
    right, wrong = await played.rollout(2), await played.rollout(0)
    assert (right.reward, right.components, wrong.reward) == (1.5, {"score": 1.5, "acc": 1, "index": 2}, -0.5)
    assert played.servers.requests[0]["messages"] == [{"role": "user", "content": "2 + 1?"}]


async def test_a_number_is_the_reward_and_a_dict_without_a_score_is_a_failure(table):
    assert (await table(load(compute_score="verls_rewards:plain"), ["abc"]).rollout()).reward == 3
    assert "no score" in (await table(load(compute_score="verls_rewards.py:nameless")).failure()).summary


@pytest.mark.parametrize(("reply", "reward"), [("1 and 1.\n#### 2", 1), ("So \\boxed{2.0}", 1), ("#### 3", 0)])
async def test_without_a_function_the_answer_is_graded_as_mathematics(table, reply, reward):
    assert (await table(load(), [reply]).rollout(1)).reward == reward


async def test_images_take_the_places_of_their_marks(table):
    Image.new("RGB", (4, 4)).save(saved := io.BytesIO(), "PNG")
    write("train.parquet", prompt=[{"role": "user", "content": "See <image>."}], images=[{"bytes": saved.getvalue()}])
    await (played := table(load())).rollout()
    assert [part["type"] for part in played.servers.requests[0]["messages"][0]["content"]] == [
        "text",
        "image_url",
        "text",
    ]


@pytest.mark.parametrize(
    ("changes", "args", "cause"),
    [
        ({}, {"path": "verls_rewards.py"}, "as Parquet"),
        ({}, {"held_out_path": "test.parquet"}, "no such file"),
        ({}, {"compute_score": "verls_rewards.py:of_a_batch"}, "solution_str, "),
        ({}, {"compute_score": "verls_rewards.py:missing"}, "missing"),
        ({}, {"compute_score": "missing.py"}, "Correct compute_score"),
        ({}, {"reward_kwargs": {"bonus": 1}}, "no effect"),
        ({"prompt": "1 + 1?"}, {}, "list of messages"),
        ({"reward_model": {"style": "model"}}, {}, "no reward_model.ground_truth"),
        ({"reward_model": {"ground_truth": {"target": ["a"]}}}, {}, "compute_score"),
        ({"reward_model": {"ground_truth": "assert f(1)\n" * 99}}, {}, "row 1: .* compute_score"),
        ({"extra_info": {"need_tools_kwargs": True}}, {}, "tool loop"),
    ],
)
def test_what_cannot_be_trained_on_is_named(changes, args, cause):
    write("train.parquet", **changes)
    with pytest.raises(ConfigError, match=cause):
        load(**args)


def test_rl_init_knows_the_layout_and_finds_the_held_out_file(tmp_path):
    write("test.parquet")
    assert "verl's layout" in rl("init", "train.parquet", "--compute-score", "verls_rewards.py", cwd=tmp_path).stdout
    (env,) = load_config([tmp_path / "rl.toml"]).orchestrator.env
    assert env.args == {"path": "train.parquet", "held_out_path": "test.parquet", "compute_score": "verls_rewards.py"}
    assert [row["answer"] for row in rl_lines("examples", "rl.toml")] == ["1", "2", "3", "4"]
