"""`rl eval --demonstrations` against a scripted solver, which gives no token ids and has no route but the chat's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

from inflight_rl import ConfigError, Env, evaluate
from testkit.messages import names, naming
from testkit.runs import rl, rl_lines, write_config
from testkit.workers import json_lines, tool_call

BASE = {"output_dir": "run", "model": {"name": "some/model"}}


class Solver(BaseHTTPRequestHandler):
    """Calls a tool if it has one, and otherwise repeats what it was told last."""

    def do_GET(self):
        self.reply(*((200, {"data": [{"id": "solver"}]}) if self.path == "/v1/models" else (404, {})))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        last = request["messages"][-1]
        calls = "tools" in request and last["role"] == "user"
        message = tool_call("look", {"at": last["content"]}) if calls else {"content": last["content"]}
        self.reply(200, {"choices": [{"message": {"role": "assistant", **message}}]})

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 256)
    with ThreadingHTTPServer(("127.0.0.1", 0), Solver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_demonstrations_are_of_training_examples_only(url, tmp_path):
    (questions := tmp_path / "questions.csv").write_text("question,answer\n" + "".join(f"{n},{n}\n" for n in range(30)))
    env = {"id": "qa", "args": {"path": str(questions), "grader": "exact", "worked_examples": 1}}
    config, out = write_config(tmp_path, "some/model", orchestrator={"env": [env]}), tmp_path / "out.jsonl"
    result = rl("eval", config, "--url", url, "--demonstrations", out)

    # This config has no evaluation. The run that learns from the file will, and must find its examples unseen.
    trained = rl_lines("examples", config, "--orchestrator.eval.num_examples", 2)
    assert len(trained) == 26
    assert names(result.stderr, "26 training examples", "held-out")
    assert names(result.stderr, "26 demonstrations", out)
    for row, example in zip(json_lines(out), trained, strict=True):
        *opening, shot, question = example["prompt"]
        answer = {"role": "assistant", "content": example["answer"]}
        assert row["messages"] == [*opening, shot | {"weight": 0}, question, answer]
        assert (row["env"], row["example_id"], row["reward"]) == ("qa", str(example["example_id"]), 1)


def test_the_api_writes_tool_calls_and_counts_the_rollouts_that_have_no_score(url, tmp_path):
    async def look(example, policy):
        import asyncio

        word, tools = example["prompt"][0]["content"], [{"name": "look"}]
        call = (await policy.chat(word, tools=tools)).message
        await asyncio.sleep(60 if word == "slow" else 0)
        assert word != "broken"
        await policy.chat([*example["prompt"], call, {"role": "tool", "content": word}], tools=tools)

    words = ["good", "bad", "slow", "broken", "beyond the count"]
    env = Env(words, held_out=["unseen"], rollout=look, rewards=lambda reply: 0.0 if reply == "bad" else 0.5)
    settings = {"num_examples": 1, "rollouts_per_example": 2, "pass_reward": 0.5, "env": [{"id": "larger-number"}]}
    keys = {"output_dir": tmp_path, "orchestrator": {"eval": settings, "rollout_timeout_s": 3, "max_retries": 0}}
    result = evaluate(BASE, env, url=url, demonstrations=tmp_path / "out.parquet", examples=4, **keys)

    assert (list(result.figures), result.demonstrations.rollouts) == (["env"], 8)
    assert result.demonstrations.left_out == {"duplicate": 1, "below_reward": 2, "timed_out": 2, "failed": 2}
    [row] = pd.read_parquet(result.demonstrations.path).to_dict("records")
    assert [message["content"] for message in json.loads(row["messages"])] == ["good", None, "good", "good"]
    assert json.loads(row["tools"]) == [{"type": "function", "function": {"name": "look"}}]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "facts"),
    [
        ({"demonstrations": "a.txt"}, ["a.txt", ".jsonl"]),
        ({"demonstrations": "folder.jsonl"}, ["folder.jsonl", "is a folder"]),
        ({"demonstrations": "a.jsonl", "examples": 0}, ["0", "1 or more"]),
        ({"demonstrations": "a.jsonl", "min_reward": "high"}, ["'high'", "number"]),
        ({"examples": 5}, ["Add --demonstrations", "num_examples"]),
    ],
)
def test_mistakes_are_refused_before_anything_runs(tmp_path, monkeypatch, arguments, facts):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.jsonl").mkdir()
    with pytest.raises(ConfigError, match=naming(*facts)):
        evaluate(BASE, "larger-number", **arguments)
