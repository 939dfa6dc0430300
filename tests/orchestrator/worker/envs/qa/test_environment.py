import subprocess
import sys

import pytest

from inflight_common.errors import ConfigError
from orchestrator.worker.envs import discovery
from testkit.messages import naming
from testkit.runs import rl_lines, write_config
from tests.envs.support import question

pytestmark = pytest.mark.quick


def questions_file(path, questions):
    path.write_text("question,answer\n" + "".join(f"{each},007\n" for each in questions))
    return str(path)


def sides(evaluated=True, **args):
    env = discovery.load("qa", args, evaluated)
    return [[question(example) for example in env.examples(held_out)] for held_out in (False, True)]


def test_a_tenth_is_held_out_by_seed_whatever_the_order_and_repeats_stay_together(tmp_path):
    asked = [f"q{n}" for n in range(50)]
    path = questions_file(tmp_path / "q.csv", [*asked, *map(str.upper, asked)])
    training, held_out = sides(path=path)
    assert (len(training), len(held_out)) == (90, 10)
    assert not {*map(str.lower, training)} & {*map(str.lower, held_out)}
    assert sides(path=questions_file(tmp_path / "r.csv", asked[::-1]))[1] == held_out[::2]
    assert set(sides(path=path, seed=1)[1]) != set(held_out)


@pytest.mark.parametrize(
    ("rows", "evaluated", "args", "held_out"),
    [
        (5, True, {}, 0),
        (100, False, {}, 0),
        (100, False, {"held_out_share": 0.29}, 29),
        (100, True, {"held_out_share": 0}, 0),
        (100, True, {"held_out_share": 1}, 100),
    ],
)
def test_how_many_are_held_out(tmp_path, rows, evaluated, args, held_out):
    path = questions_file(tmp_path / "q.csv", range(rows))
    assert list(map(len, sides(evaluated, path=path, **args))) == [rows - held_out, held_out]


def test_a_held_out_file_takes_its_questions_out_of_training(tmp_path):
    path, apart = questions_file(tmp_path / "q.csv", "abc"), questions_file(tmp_path / "test.csv", "Cd")
    assert sides(path=path, held_out_path=apart) == [["a", "b"], ["C", "d"]]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "needs either a file"),
        ({"path": "missing.csv"}, "missing.csv: No such file"),
        ({"path": 3}, naming("`str", "`int`", "`path`")),
        ({"path": "q", "grader": "exakt"}, "Choose from exact, number"),
        ({"path": "q", "tolerance": 0.1}, naming("'tolerance'", 'grader = "exact"')),
        ({"path": "q", "grader": "judge"}, "missing required field `judge_model`"),
        ({"path": "q", "split": "test"}, naming("split", "dataset")),
        ({"path": "q", "held_out_share": 10}, "held_out_share"),
        ({"path": "q", "held_out_share": 0.1, "held_out_path": "r"}, "both choose"),
    ],
)
def test_args_that_cannot_act_are_refused(args, message):
    with pytest.raises(ConfigError, match=message):
        discovery.load("qa", args)


def test_a_csv_needs_no_heavy_library(tmp_path):
    code = "import sys, orchestrator.worker.envs.qa as qa; qa.load_environment(path=sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, questions_file(tmp_path / "q.csv", "ab")]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "orchestrator.worker.envs.qa" in modules
    assert not {"verifiers", "datasets", "pyarrow", "openai", "sympy"} & set(modules)


def test_rl_examples_shows_every_row_of_a_run_that_does_not_evaluate(tmp_path):
    env = {"id": "qa", "args": {"path": questions_file(tmp_path / "q.csv", range(20)), "grader": "exact"}}
    assert rl_lines("examples", write_config(tmp_path, "model", orchestrator={"env": [env]})) == [
        {"env": "qa", "example_id": n, "prompt": [{"role": "user", "content": str(n)}], "answer": "007"}
        for n in range(20)
    ]


def test_worked_examples_differ_in_their_answers_and_are_never_asked(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\na,yes\nb,yes\nc,no\nA,yes\n")
    [example] = discovery.load("qa", {"path": str(tmp_path / "q.csv"), "worked_examples": 2}).examples(False)
    assert [message["content"] for message in example["prompt"]] == ["a", "yes", "c", "no", "b"]
