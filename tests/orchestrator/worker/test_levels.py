import pytest
from datasets import Dataset

from inflight_common.errors import ConfigError
from inflight_rl.env import ByLevel, Env
from orchestrator.worker import levels
from orchestrator.worker.envs import discovery

pytestmark = pytest.mark.quick


def read(examples):
    found = levels.read_levels(examples)
    return found and (found.values, [found[position] for position in range(len(examples))])


def rows(*cells):
    return [{"prompt": "a", "difficulty": cell} for cell in cells]


@pytest.mark.parametrize("kind", [list, Dataset.from_list, lambda each: Env(Dataset.from_list(each)).examples(False)])
def test_a_column_gives_rising_levels(kind):
    assert read(kind(rows(10, 2.5, 10, -1))) == ((-1, 2.5, 10), [10, 2.5, 10, -1])
    assert read(kind([{"prompt": "a"}])) is None


def test_a_file_of_questions_has_levels_and_its_rows_stay_what_a_resume_knows(tmp_path):
    (path := tmp_path / "q.csv").write_text("question,answer, Difficulty\na,1,10\nb,2, 9\n")
    examples = discovery.load("qa", {"path": str(path)}).examples(False)
    assert read(examples) == ((9, 10), [10, 9])
    assert set(examples.source[0]) == {"example_id", "prompt", "answer"}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1, "hard"], "position 1 is 'hard'"),
        ([float("nan")], "position 0 is nan"),
        ([None, 1], "position 0 has no difficulty"),
        (range(257), "over 256 values"),
    ],
)
def test_a_column_that_gives_no_order_is_refused(cells, message):
    with pytest.raises(ConfigError, match=f'{message}.*difficulty = "fixed"'):
        read(Env(rows(*cells)).examples(False))


def test_examples_on_demand_are_repeatable_and_are_not_made_to_learn_their_levels():
    made = []

    def make(level, rng):
        made.append(level)
        return f"{level} {rng.random()}"

    examples = Env(ByLevel(make, [3, 1], count=5)).examples(False)
    made.clear()
    assert (read(examples), made) == (((1, 3), [3, 1, 3, 1, 3]), [])
    again, other = (list(ByLevel(make, [3, 1], count=5, seed=seed)) for seed in (0, 1))
    assert [examples[position] for position in range(5)] == again
    assert len({row["prompt"] for row in again + other}) == 10
    assert [row["prompt"][0] for row in again] == [str(row["difficulty"]) for row in again]


def test_other_rows_on_demand_are_refused_if_reading_them_would_take_too_long(monkeypatch):
    class Endless:
        def __len__(self):
            return 10**12

        def __getitem__(self, position):
            return {"difficulty": 1}

    monkeypatch.setattr(levels, "_READING_S", 0.1)
    with pytest.raises(ConfigError, match="ByLevel"):
        levels.read_levels(Endless())
