"""`inference` as a process: how it ends, and what it says when vLLM does."""

import json
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import anyio
import pytest

from contracts.store.folder import RunFolder
from inference.extension import BUSY_FOLDER_VARIABLE, Routes
from inference.vllm.failure import explain_exit
from inference.vllm.launch import _watch_engine
from inflight_common.host.network import free_port
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from testkit.messages import names
from testkit.servers import start_server, wait_until_gone

# Answers /health, holds shared memory, has a child, and like that child ignores SIGTERM.
STUBBORN = """
import http.server, os, signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=1)
subprocess.Popen(["sleep", "600"], env={**os.environ, "MEMORY": memory.name})
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
port = next(int(word.split("=")[1]) for word in sys.argv if word.startswith("--port="))
http.server.HTTPServer(("127.0.0.1", port), Healthy).serve_forever()
"""
OUT_OF_MEMORY = r"""
print("(APIServer pid=5) WARNING [utils.py:3] A low ulimit may cause `OSError: Too many open files`.")
print("(Worker pid=7) ERROR [executor.py:9] Traceback (most recent call last):")
print("(Worker pid=7) ERROR [executor.py:9] torch.OutOfMemoryError: CUDA out of memory.\x1b]0;title\x07")
print("(APIServer pid=5) a frame\n" * 200)
raise RuntimeError("Engine core initialization failed. See root cause above.")
"""


@pytest.fixture
def start(model_folder, tmp_path):
    servers = []

    def start(python, port=None, **settings):
        settings = {f"inference.{key}": value for key, value in {"vllm.python": python, **settings}.items()}
        servers.append(start_server(model_folder, tmp_path, "vllm", port, settings))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def ending(server):
    code = server.process.wait(280)
    output = server.output.read_text()
    assert "Traceback" not in output
    return code, output


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)])
def test_nothing_outlives_the_listed_process(start, other_environment, tmp_path, number, code):
    server = start(other_environment("0.35.0+cpu", STUBBORN))
    server.wait_until_healthy()
    assert [process.pid for process in RunFolder(tmp_path / "run").processes.alive()] == [server.process.pid]
    processes = server.processes()
    (child,) = [process for process in processes if process.name() == "sleep"]
    litter = [Path(child.environ()["VLLM_RPC_BASE_PATH"]), Path("/dev/shm", child.environ()["MEMORY"])]
    assert all(path.exists() for path in litter)
    server.process.send_signal(number)
    assert ending(server)[0] == code
    wait_until_gone(processes)
    assert not any(path.exists() for path in litter)


def test_several_servers_share_a_run_folder(start, other_environment, tmp_path):
    python = other_environment("0.35.0+cpu", STUBBORN)
    servers = [start(python), start(python, urls=["http://127.0.0.1:1/v1"])]
    for server in servers:
        server.wait_until_healthy()
        Wait("its notice", 120, "").block_until(lambda server=server: f"at {server.url}" in server.output.read_text())
    listed = RunFolder(tmp_path / "run").processes.alive()
    assert {process.pid for process in listed} == {server.process.pid for server in servers}


def test_a_killed_vllm_is_reported_and_its_children_go_too(start, other_environment):
    server = start(other_environment("0.35.0+cpu", STUBBORN))
    server.wait_until_healthy()
    processes = server.processes()
    next(process for process in processes if process.name() == "sleep").parent().kill()
    code, output = ending(server)
    assert code == 75
    assert "vLLM was killed" in output
    wait_until_gone(processes)


def test_the_cause_is_dug_out_from_under_the_tracebacks(start, other_environment, tmp_path):
    code, output = ending(start(other_environment("0.35.0+cpu", OUT_OF_MEMORY)))
    assert code == 1
    assert "OutOfMemoryError: CUDA out of memory" in output
    assert "Lower inference.vllm.gpu_memory_utilization" in output
    assert "See root cause" not in output
    assert "open files" not in output
    assert "\x1b" not in output
    (log,) = (tmp_path / "run" / "logs").glob("*.vllm.log")
    assert str(log) in output
    assert "a frame" in log.read_text()


def test_tokens_that_a_model_suppresses_stay_possible(start, other_environment, model_folder):
    settings = {"eos_token_id": [1, 2], "suppress_tokens": [7], "top_k": 5}
    (model_folder / "generation_config.json").write_text(json.dumps(settings))
    program = """
import pathlib, sys
[folder] = [word.split("=")[1] for word in sys.argv if word.startswith("--generation-config")]
raise ValueError(pathlib.Path(folder, "generation_config.json").read_text())
"""
    assert '{"eos_token_id": [1, 2]}' in ending(start(other_environment("0.35.0+cpu", program)))[1]


def test_a_driver_that_is_too_old_is_named(tmp_path):
    (log := tmp_path / "log").write_text(
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."
    )
    assert "driver 580" in str(explain_exit(1, log, 0))


@pytest.mark.parametrize(
    ("route", "reload_timeout_s", "beating"),
    [("/collective_rpc", 600, True), ("/collective_rpc", 0.01, False), ("/a", 600, False)],
)
def test_a_silent_engine_has_a_heartbeat_only_within_an_update(
    configure, tmp_path, monkeypatch, route, reload_timeout_s, beating
):
    (busy := tmp_path / "busy").mkdir()
    monkeypatch.setenv(BUSY_FOLDER_VARIABLE, str(busy))
    config = configure(port=free_port(), reload_timeout_s=reload_timeout_s)  # nothing answers there
    exits, before = iter([None, 0]), vitals.beats

    class Vllm:
        exit = property(lambda _: time.sleep(0.02) or next(exits))

    async def engine(scope, receive, send):
        _watch_engine(Vllm(), config, "key", busy)

    scope = {"type": "http", "method": "POST", "path": route, "app": SimpleNamespace(state=Mock())}
    anyio.run(Routes(engine), scope, None, None)
    assert (vitals.beats > before, list(busy.iterdir())) == (beating, [])


def test_a_start_that_hangs_has_a_deadline(start, other_environment):
    code, output = ending(start(other_environment("0.35.0+cpu", "import time; time.sleep(600)"), start_timeout_s=0.2))
    assert code == 1
    assert names(output, "waiting", "vLLM", "start")


def test_a_used_port_stops_the_start_before_the_folder_is_made(start, other_environment, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        code, output = ending(start(other_environment("0.35.0+cpu"), port=holder.getsockname()[1]))
    assert code == 2
    assert "is in use" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.timeout(900)
def test_real_vllm_refusing_a_flag_is_a_config_error(model_folder, tmp_path):
    server = start_server(model_folder, tmp_path, "vllm", settings={"inference.vllm.args": ["--no-such-flag"]})
    code, output = ending(server)
    assert code == 2
    assert "unrecognized arguments: --no-such-flag" in output
    assert "Correct inference.vllm.args" in output
