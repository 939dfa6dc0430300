"""Three real servers: one is killed, one is frozen, and both come back."""

import signal
from collections import Counter
from contextlib import ExitStack, contextmanager

import psutil
import torch
from transformers import AutoModelForCausalLM

from contracts.store.folder import RunFolder
from testkit.runs import Part, rl_lines, write_config
from testkit.servers import KEY, start_server

STEPS = 24


@contextmanager
def paused(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_no_rollout_is_lost_or_served_by_stale_weights(tmp_path, echo_model, monkeypatch):
    monkeypatch.setenv("INFLIGHT_API_KEY", KEY)
    folder = RunFolder(tmp_path / "run")
    with ExitStack() as stack:

        def start(port=None):
            server = start_server(echo_model, tmp_path / "servers", port=port)
            stack.callback(server.stop)
            return server

        _, killed, frozen = servers = [start(), start(), start()]
        env = {"id": "testkit.envs.echo", "args": {"train": 4 * STEPS, "turns": 2, "delay_s": 0.1}}
        config = write_config(
            tmp_path,
            echo_model,
            max_steps=STEPS,
            orchestrator={"max_staleness": 2, "max_inflight_rollouts": 32, "env": [env]},
            inference={"urls": [server.url for server in servers], "health_timeout_s": 4},
            keep={"weights": "all"},
        )
        for server in servers:
            server.wait_until_healthy()
        run = stack.enter_context(Part("rl", config))
        run.until(lambda: folder.weights.newest() >= 3)
        killed.stop()
        frozen.signal_all(signal.SIGSTOP)
        run.until(lambda: f"{frozen.url} is unhealthy" in run.output and folder.weights.newest() >= 9)
        [trainer] = [process for process in folder.processes.alive() if process.role == "trainer"]
        with paused(trainer.pid):  # or the run would end before a new server has loaded torch
            frozen.signal_all(signal.SIGCONT)
            start(killed.port)
            run.until(lambda: all(f"{server.url} is back" in run.output for server in (killed, frozen)))
        output = run.finish()
    assert f"{killed.url} is unhealthy" in output

    rollouts, metrics = rl_lines("rollouts", folder.path, "--tokens"), folder.metrics.merged()
    assert Counter(row["example_id"] for row in rollouts) == dict.fromkeys(range(4 * STEPS), 4)
    assert sum(row["failures"] + row["timeouts"] + row["replaced"] for row in metrics) == 0
    assert min(row["servers"] for row in metrics[3:]) <= 1
    assert max(row["servers"] for row in metrics[-5:]) == 3
    models = [AutoModelForCausalLM.from_pretrained(echo_model)]
    models += [AutoModelForCausalLM.from_pretrained(folder.weights.folder(step)) for step in range(1, STEPS)]
    checked = 0
    for row in rollouts:
        for call in row["calls"]:
            assert row["step"] - 1 - call["version"] <= 2
            if call["version"] == call["end_version"]:  # then those very weights must have made it
                with torch.no_grad():
                    logits = models[call["version"]](torch.tensor([call["prompt_ids"]])).logits[0, -1]
                assert abs(logits.log_softmax(-1)[call["completion_ids"][0]] - call["logprobs"][0]) < 1e-3
                checked += 1
    assert checked > len(rollouts) / 2
