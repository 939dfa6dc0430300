import json

import pyarrow
import pyarrow.parquet
import pytest

from inflight_common.errors import ConfigError
from inflight_common.images import data_url, image, image_bytes
from orchestrator.worker.envs.qa import load_environment
from testkit.envs.pictures import noise

pytestmark = pytest.mark.quick

PICTURES = [image_bytes(noise(seed)) for seed in range(10)]


def load(path, **args):
    return load_environment(path=str(path), image_column="image", **args)


def test_paths_data_urls_and_parquet_cells_give_the_same_prompt(tmp_path):
    (tmp_path / "a b.png").write_bytes(PICTURES[0])
    (tmp_path / "q.csv").write_text("question,answer,Image\nwhat,a, a b.png\nnone,b,\n")
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "what", "answer": "a", "image": [data_url(PICTURES[0])]}))
    table = {"question": ["what"], "answer": ["a"], "image": [{"bytes": PICTURES[0], "path": None}]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "q.parquet")
    expected = [{"role": "user", "content": [image(PICTURES[0]), {"type": "text", "text": "what"}]}]
    for name in ("q.csv", "q.jsonl", "q.parquet"):
        assert load(tmp_path / name).examples(False)[0]["prompt"] == expected
    assert load(tmp_path / "q.csv").examples(False)[1]["prompt"] == [{"role": "user", "content": "none"}]


def test_one_text_with_different_images_is_different_questions(tmp_path):
    rows = [{"question": "what", "answer": "a", "image": data_url(each)} for each in PICTURES * 2]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    env = load(tmp_path / "q.json", held_out_share=0.3)
    trained, held_out = ({each["images"][0] for each in env.examples(side)} for side in (False, True))
    assert (len(trained), len(held_out), trained & held_out) == (7, 3, set())


@pytest.mark.parametrize(
    ("cell", "cause"), [("gone.png", "No such file"), ("q.csv", "none of PNG"), ("http://127.0.0.1:9/a", "is fetched")]
)
def test_a_bad_image_is_named_by_its_line(cell, cause, tmp_path):
    (tmp_path / "q.csv").write_text(f"question,answer,image\nfine,a,\nwhat,a,{cell}\n")
    with pytest.raises(ConfigError, match=rf"q\.csv:3: .*{cause}"):
        load(tmp_path / "q.csv")
