"""A real run with secrets planted in every way there is to give one, and an environment that leaks them all."""

from contextlib import suppress

import psutil

from inflight_common.runtime.waiting import Wait
from testkit.runs import Part, rl, rl_lines, write_config

MARK = "pl4nted-secret"
CARELESS = """
import logging, os, sys
from inflight_rl.env import Env

def load_environment(**args):
    everything = f"{args} {list(args.values())} {os.environ['HF_TOKEN']} {os.environ['SERVERS']}"
    open(os.environ["SEEN"], "w").write(everything)
    print("loading with", everything)
    failures = [RuntimeError(f"refused: {everything}")] * 5

    async def rollout(example, policy):
        await policy.chat([{"role": "user", "content": f"no {args['password']} {args['url']}"}])
        logging.getLogger("client").error("sent %s", everything)
        if failures:
            raise failures.pop()

    async def reward(reply):
        print(everything, file=sys.stderr)
        return float(len(reply) % 2)

    return Env(list("abcdefgh"), held_out=["z"], rollout=rollout, rewards=[reward])
"""


def test_no_secret_reaches_a_file_the_output_or_a_childs_arguments(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "careless.py").write_text(CARELESS)
    for name in ("HF_TOKEN", "SERVERS", "ODD_NAME"):
        monkeypatch.setenv(name, f"{MARK}-{name}")
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    args = {"api_key": f"{MARK}-literal", "password": "${ODD_NAME}", "url": f"https://me:{MARK}-url@host/"}
    config = write_config(
        tmp_path,
        tiny_model,
        max_steps=2,
        orchestrator={"env": [{"id": "careless", "args": args}], "eval": {}},
        inference={"api_key_env": "SERVERS"},
        trackers={"tensorboard": True},
    )
    typed = ["--orchestrator.env.0.args.judge_token", f"{MARK}-typed"]
    arguments = set()

    def ended():
        with suppress(psutil.Error):
            for child in psutil.Process(run.process.pid).children(recursive=True):
                if child.cmdline()[-1:] != typed[-1:]:  # a fork has its parent's, until it becomes the child
                    arguments.add(" ".join(child.cmdline()))
        return run.process.poll() is not None

    with Part("rl", config, *typed) as run:
        Wait("the run", 240, "").block_until(ended, poll_s=0.1)
        output = run.finish()
    rl("report", "run", "-o", "run/report.html")
    job = rl("train", config, *typed, "--cluster.slurm", "--dry-run").stdout

    seen = (tmp_path / "seen").read_text()
    assert all(f"{MARK}-{each}" in seen for each in ("literal", "url", "typed", "ODD_NAME", "HF_TOKEN", "SERVERS"))
    assert all(any(part in line for line in arguments) for part in ("inference", "trainer", "orchestrator.worker"))
    files = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert any(b"refused: {'api_key': '${INFLIGHT_SECRET_API_KEY" in data for data in files.values())
    assert [path for path, data in files.items() if MARK.encode() in data] == []
    assert MARK not in output + job + "".join(arguments)

    config.write_text(config.read_text().replace(f"{MARK}-literal", "rotated"))
    assert "finished at step 2" in rl("train", config, *typed).stdout


LOOKALIKES = {"question": "sk-" + "a1" * 9, "answer": "hf_" + "b2" * 10, "reply": "Bearer c3c3c3c3 a://me:d4d4d4d4@h"}
GAME = f"""
from inflight_rl.env import Env

async def rollout(example, policy):
    await policy.chat(example["prompt"])
    return {{"messages": [*example["prompt"], {{"role": "assistant", "content": {LOOKALIKES["reply"]!r}}}]}}

def load_environment(question, password):
    examples = [{{"prompt": question, "answer": password}}]
    return Env(examples * 8, rollout=rollout, rewards={{"nothing": lambda reply: 0.0}})
"""


def test_task_data_that_looks_like_a_key_comes_through_whole(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "game.py").write_text(GAME)
    args = {"question": LOOKALIKES["question"], "password": LOOKALIKES["answer"]}
    config = write_config(tmp_path, tiny_model, max_steps=1, orchestrator={"env": [{"id": "game", "args": args}]})
    rl("train", config)
    rl("report", "run", "-o", "report.html")

    example, rollout = rl_lines("examples", config)[0], rl_lines("rollouts", "run")[0]
    assert (example["prompt"], example["answer"]) == (LOOKALIKES["question"], LOOKALIKES["answer"])
    assert [message["content"] for message in rollout["messages"]] == [LOOKALIKES["question"], LOOKALIKES["reply"]]
    for shown in (rl("check", config).stdout, (tmp_path / "report.html").read_text()):
        assert [name for name, text in LOOKALIKES.items() if text not in shown] == []
