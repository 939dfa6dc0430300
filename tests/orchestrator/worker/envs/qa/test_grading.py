import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.qa import load_environment
from orchestrator.worker.envs.qa.grading.judge import UnclearVerdictError
from testkit.messages import naming
from tests.envs.support import play, question

pytestmark = pytest.mark.anyio
CITIES = {"choices": ["Rome", "Paris", "A coruna"]}


@pytest.fixture
def load(tmp_path):
    def load(rows, **args):
        (tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"question": "Which?", **row}) for row in rows))
        return load_environment(path=str(tmp_path / "q.jsonl"), **args)

    return load


@pytest.mark.quick
@pytest.mark.parametrize(
    ("args", "row", "right", "wrong"),
    [
        (
            {"grader": "exact"},
            {"answer": ["New York", "NYC"]},
            [" new  york.\n", "**NYC**", "<think>Rome</think>NYC", "So \\boxed{\\text{NYC}}", "<answer>NYC</answer>"],
            ["York", "New York or Rome", "", "<think>\\boxed{NYC}", "\\boxed{NYC} \\boxed{Rome}"],
        ),
        (
            {"grader": "exact"},
            {"answer": "Lima"},
            ["\\boxed{Quito} is wrong. It is \\boxed{Lima}", "<answer>\\boxed{Lima}</answer>", "Peru?\n#### Lima"],
            [
                *("\\boxed{Quito} or \\boxed{Lima}", "\\boxed{Quito}, \\boxed{Lima}", "\\boxed{Lima} or Quito"),
                *("not \\boxed{Lima}", "\\boxed{Lima", "\\boxed{Lima} <answer>Quito</answer>"),
            ],
        ),
        ({"grader": "number"}, {"answer": 2}, ["\\boxed{2 \\text{ cm}^2}"], ["\\boxed{36 \\text{ cm}^2}"]),
        ({"grader": "number"}, {"answer": 7250}, ["\\boxed{7\\,250}"], ["\\boxed{7, 250}"]),
        ({"grader": "number"}, {"answer": "12%"}, ["12", "12 %", "0.12"], ["0.12%"]),
        (
            {"grader": "math"},
            {"answer": "1.6 \\times 10^{-19}"},
            ["\\boxed{16 \\cdot 10^{-20}}"],
            ["\\boxed{9.1 \\times 10^{-31}}", "\\boxed{0}"],
        ),
        ({"grader": "math", "tolerance": 0.01}, {"answer": "\\pi"}, ["3.14", "22/7"], ["3.1"]),
        (
            {"grader": "choice"},
            {"choices": ["Rome", "Paris", "Vitamin A or B", "Oslo"], "answer": "C"},
            [
                *("Answer: $C$", "\\boxed{\\text{(C)}}", "The answer is \\( \\textbf{C} \\).", "Option C", "[C]"),
                *("C. Vitamin A or B", "vitamin a or b", "C because D is a city.", "C is correct.", "C. Not A or D."),
                "Answer: C\nI think so. A city is no vitamin.",
            ],
            [
                *(
                    "Answer: C, or maybe D",
                    "Answer: D, or maybe C",
                    "C (or D)",
                    "C, or d",
                    "C, or Oslo",
                    "C. Oslo",
                    "C/D",
                ),
                *("C. D is also possible.", "C, maybe D, I'm not sure", "C. Or maybe not.", "\\boxed{C} or D", "not C"),
                *("The answer is D, or the answer is C", "Answer: D. Another option is C", "\\boxed{D}, \\boxed{C}"),
            ],
        ),
        ({"grader": "choice"}, {"choices": ["$x^2$", "$x$"], "answer": "B"}, ["$x$", "$B$"], ["$x^2$", "B, A"]),
        ({"grader": "exact"}, {"answer": "O\u2019Neill\u2013Roe"}, ["O'Neill-Roe"], ["O'Neill", "ONeill Roe"]),
        ({"grader": "exact"}, {"answer": "007"}, ["007"], ["7", "-007", ".007"]),
        ({"grader": "exact", "case_sensitive": True}, {"answer": "Co"}, ["Co"], ["CO"]),
        (
            {"grader": "number"},
            {"answer": "3 + 4 is 7.\n#### 1,250.5"},
            ["1250.50", "From 3 we get $1,250.5.", "\\boxed{\\frac{2501}{2}} in 2 steps", "1.2505e3", "1 250.5 m"],
            ["1250", "-1250.5", "1250.5 or 3", "11250.5", "none", "1/0", "9" * 5000, "1e999999999"],
        ),
        ({"grader": "number"}, {"answer": "-0.5"}, ["\u22121/2", "x = -.5"], ["0.5", "3-0.5"]),
        ({"grader": "number"}, {"answer": "3,5"}, ["3,5", "3.5"], ["35", "5"]),
        ({"grader": "number", "decimal_mark": ","}, {"answer": "1.234"}, ["1234"], ["1,234"]),
        ({"grader": "number"}, {"answer": 10**17 + 1}, [str(10**17 + 1)], [str(10**17)]),
        ({"grader": "number", "tolerance": 0.01}, {"answer": 200}, ["198", "202"], ["197.9", "202.1"]),
        (
            {"grader": "math"},
            {"answer": "$\\frac{\\sqrt{2}}{2}$"},
            ["\\boxed{\\frac{1}{\\sqrt{2}}}", "\\sqrt{2}/2", "The answer is $\\sqrt{1/2}$."],
            ["\\boxed{\\sqrt{2}}", "", "no idea"],
        ),
        ({"grader": "math"}, {"answer": "2"}, ["It must be 2.", "4/2"], ["2\\sqrt{3}", "x+2", "2\\pi r"]),
        ({"grader": "regex"}, {"answer": r"\bcolou?r\b"}, ["A Color."], ["colours"]),
        (
            {"grader": "regex", "pattern": r"Final: (\w+)"},
            {"answer": "b"},
            ["Final: a\nFinal: B!"],
            ["b", "Final: bb", "Final: b or c"],
        ),
        (
            {"grader": "choice"},
            {**CITIES, "answer": "paris"},
            ["B", "(b)", "B. Paris", "Paris.", "Not A. The answer is **B**.", "\\boxed{B}", "Answer: B\nIt is big."],
            ["A", "Rome", "B or C", "B, C", "B) Paris\nC) A coruna", "Because", "", "B. or C."],
        ),
        ({"grader": "choice"}, {**CITIES, "answer": "A"}, ["A"], ["A coruna", "A city"]),
        ({"grader": "choice", "first_choice": 0}, {"choices": "['2', '1']", "answer": 1}, ["B"], ["A"]),
        ({"grader": "choice", "first_choice": 1}, {"A": "x", "B": "y", "C": "", "answer": 1}, ["A"], ["B"]),
        ({"grader": "choice", "choices_column": ["no", "yes"]}, {"yes": 1, "no": 2, "answer": 1}, ["B"], ["A"]),
        ({"grader": "choice"}, {"answer": "(d)"}, ["D"], ["A"]),
    ],
)
async def test_what_counts_as_right(load, args, row, right, wrong):
    env = load([row], **args)
    rewards = {reply: (await play(env, env.examples(False)[0], reply)).reward for reply in [*right, *wrong]}
    assert rewards == {**dict.fromkeys(right, 1), **dict.fromkeys(wrong, 0)}


@pytest.mark.quick
def test_choices_are_shown_with_their_letters(load):
    (example,) = load([{**CITIES, "answer": "Paris"}], grader="choice").examples(False)
    assert question(example).startswith("Which?\n\nA. Rome\nB. Paris\nC. A coruna\n")
    assert example["answer"] == "B"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("grader", "rows", "message"),
    [
        ("number", [{"answer": 1}, {"answer": "about 3"}], naming("q.jsonl:2", "'about 3'", "number")),
        ("number", [{"answer": "2.5"}, {"answer": "3,5"}], naming("q.jsonl:2", "'3,5'", "number")),
        ("regex", [{"answer": "("}], naming("q.jsonl:1", "'('", "regular expression")),
        ("choice", [{**CITIES, "answer": "D"}], naming("q.jsonl:1", "'D'", "choices")),
        ("choice", [{**CITIES, "answer": 1}], "first_choice = 0 or 1"),
        ("choice", [{"choices": "Rome or Paris", "answer": "A"}], "q.jsonl:1: the choices are"),
    ],
)
def test_an_answer_that_cannot_be_graded_is_refused(load, grader, rows, message):
    with pytest.raises(ConfigError, match=message):
        load(rows, grader=grader)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("args", "answer", "endless"),
    [({"grader": "math"}, "2", "\\boxed{9^{9^{9^9}}}"), ({"grader": "regex"}, r"^(\d+ ?)+$", "1" * 60 + "!")],
)
async def test_a_reply_that_would_never_be_graded_is_wrong_and_the_next_is_graded(
    load, monkeypatch, args, answer, endless
):
    env = load([{"answer": answer}], **args)
    with monkeypatch.context() as patch:
        patch.setattr("inflight_grading.bounded.CPU_S", 0.3)
        assert (await play(env, env.examples(False)[0], endless)).reward == 0
    assert (await play(env, env.examples(False)[0], "2" if args["grader"] == "regex" else "\\sqrt{4}")).reward == 1


@pytest.mark.parametrize("grader", ["exact", "number", "math", "choice"])
async def test_long_repetitive_replies_are_graded(load, grader):
    """Any of these would outlast the test's timeout if reading took quadratic time."""
    env = load([{"answer": "B" if grader == "choice" else "5"}], grader=grader)
    pieces = [
        "\\boxed{",
        "<answer>",
        "answer: ",
        "\\(",
        "$1 ",
        " ",
        "\n",
        "1,",
        "or ",
        "a",
        "#### \n",
        "\\text{",
        "C. ",
    ]
    for piece in pieces:
        for reply in (piece * 25_000 + "x", "B. " + piece * 25_000 + "\nor A"):
            assert (await play(env, env.examples(False)[0], reply)).reward == 0, piece


class ScriptedJudge(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen = (
            self.headers["authorization"],
            json.loads(self.rfile.read(int(self.headers["content-length"]))),
        )
        self.send_response(400 if self.server.says is None else 200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": self.server.says}}]}).encode())


@pytest.fixture
def judge():
    with HTTPServer(("127.0.0.1", 0), ScriptedJudge) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.quick
async def test_a_judge_decides_and_anything_but_a_verdict_is_a_failure(load, judge, monkeypatch):
    url = f"http://127.0.0.1:{judge.server_port}/v1"
    args = {"grader": "judge", "judge_model": "wise", "judge_url": url, "judge_key_env": "JUDGE_KEY"}
    with pytest.raises(ConfigError, match=naming("JUDGE_KEY", "not set")):
        load([{"answer": "Paris"}], **args)
    monkeypatch.setenv("JUDGE_KEY", "secret")
    env = load([{"answer": "Paris"}], **args)

    async def reward(says):
        judge.says = says
        return (await play(env, env.examples(False)[0], "The capital, {answer}")).reward

    verdicts = ["CORRECT", "Looks incorrect at first.\n**Correct**", "Verdict: INCORRECT.", "CORRECT?\nINCORRECT"]
    assert [await reward(says) for says in verdicts] == [1, 1, 0, 0]
    key, request = judge.seen
    assert (key, request["model"]) == ("Bearer secret", "wise")
    assert all(part in request["messages"][0]["content"] for part in ("Which?", "Paris", "The capital, {answer}"))
    for says in ("That is not correct.", "CORRECT or INCORRECT", "", "<think>Hm.\nCORRECT"):
        with pytest.raises(UnclearVerdictError, match=re.escape(repr(says))):
            await reward(says)
    with pytest.raises(openai.BadRequestError):
        await reward(None)
    await env.close()
