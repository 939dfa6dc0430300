"""In a real terminal: tmux gives a pty, and says what is on its screen."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from inflight_common.runtime.waiting import Wait
from testkit.runs import command, rl_lines
from testkit.sleeping_server import sleeping_servers
from testkit.watched import add_step, config_without_a_model, new_run

GATED = """
import asyncio, os, pathlib
from testkit.envs.echo import Echo

class load_environment(Echo):
    async def rollout(self, example, policy):
        print("my key is", os.environ["OPENAI_API_KEY"])
        while example["example_id"] >= 3 and not pathlib.Path("go").exists():
            await asyncio.sleep(0.02)
        return await super().rollout(example, policy)
"""


class Terminal:
    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *words):
        tmux = ["tmux", "-u", "-f", os.devnull, "-S", self._socket, *words]
        return subprocess.run(tmux, capture_output=True, text=True, check=True).stdout

    def start(self, words, cwd, columns=100, lines=40, **variables):
        variables = {"PYTHONIOENCODING": "utf-8", "OPENAI_API_KEY": "correct-horse-battery", **variables}
        line = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *words])
        script = f'trap : INT; {line}; echo "exit $?"; read _'
        self.tmux("new-session", "-d", "-x", str(columns), "-y", str(lines), "-c", str(cwd), "sh", "-c", script)

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", "-S", "-", *flags).rstrip()

    def shows(self, *texts):
        def shown():
            screens[:] = [self.screen("-J")]
            found = all(text in screens[0] for text in texts)
            assert found or "\nexit " not in screens[0], screens[0]
            return found

        screens = []
        Wait(f"the screen to show {texts}", 180, "").block_until(shown, 0.1)
        return screens[0]

    def assert_sane(self):
        assert self.tmux("display", "-p", "#{cursor_flag} #{alternate_on} #{cursor_x}").split() == ["1", "0", "0"]


@pytest.fixture
def terminal():
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a small limit
        terminal = Terminal(f"{short}/tmux")
        yield terminal
        terminal.tmux("kill-server")


def test_training_is_drawn_and_ctrl_c_leaves_a_sane_terminal(terminal, tmp_path, tiny_model):
    envs = [{"id": "testkit.envs.echo", "name": "[red]a", "args": {"faults": {"1": "raise"}, "train": 4}}]
    changes = {"max_steps": 100_000, "model": {"name": str(tiny_model)}, "orchestrator": {"env": envs}}
    config = config_without_a_model(tmp_path, **changes, log={"json_lines": True})
    terminal.start(command("rl", "train", config), tmp_path, lines=60)
    terminal.shows("loading the model")
    screen = terminal.shows(" left, ", "\n[red]a ", " of 16 in use", "bound 1", "serving version", "limit now")
    assert "trainer      running" in screen
    [status] = rl_lines("status", tmp_path / "run", "--json")
    assert status["limit"]["cause"]
    terminal.tmux("send-keys", "C-c")
    screen = terminal.shows("exit 130")
    assert screen.count("/100000") == 1  # one picture, and no line a step
    assert "The same command resumes" in screen
    assert "not running" in screen
    assert any(line.startswith("warning ") and "[red]a" in line for line in screen.splitlines())
    terminal.assert_sane()
    logs = list((tmp_path / "run/logs").glob("*.log"))
    assert {log.stem.partition("-")[0] for log in logs} == {"supervisor", "orchestrator", "trainer", "inference", "env"}
    assert all(json.loads(line)["time"] for log in logs for line in log.read_text().splitlines())


def test_the_summary_stands_below_the_last_picture(terminal, tmp_path, tiny_model):
    config = config_without_a_model(tmp_path, max_steps=2, model={"name": str(tiny_model)})
    terminal.start(command("rl", "train", config), tmp_path, lines=60)
    above, picture, below = terminal.shows("exit 0").partition("step 2/2")
    assert picture
    assert "/2 " not in above
    assert "weights/step_2" in below
    terminal.assert_sane()


def test_watching_in_a_small_plain_terminal_follows_a_run_to_its_end(terminal, tmp_path):
    names = [f"env{index}" for index in range(32)]
    _, folder = new_run(tmp_path, orchestrator={"env": [{"id": "qa", "name": name} for name in names]})
    watch = command("rl", "status", folder.path, "--watch")
    add_step(folder, 1, dict.fromkeys(names, 0.25))
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as piped:
        terminal.start(watch, tmp_path, 50, 10, PYTHONIOENCODING="ascii", NO_COLOR="1")
        terminal.shows("step 1/3", "not running", "0.250")
        first = piped.stdout.readline()
        for step in (2, 3):
            add_step(folder, step, dict.fromkeys(names, step / 4))
        lines = [first, *piped.stdout]
    assert [line.split()[:4] for line in lines] == [["step", f"{n}/3", "reward", f"{n / 4:.3f}"] for n in (1, 2, 3)]
    screen = terminal.shows("exit 0")
    assert screen.isascii()
    assert (screen.count("step "), screen.count("finished"), screen.count("more environments")) == (1, 1, 1)
    assert "\x1b[36m" not in terminal.screen("-e")
    terminal.assert_sane()


def test_an_evaluation_shows_progress_and_its_workers_log_no_key(terminal, tmp_path):
    (tmp_path / "gated.py").write_text(GATED)
    with sleeping_servers() as (server,):
        config = config_without_a_model(tmp_path, orchestrator={"env": [{"id": "gated"}]})
        terminal.start(command("rl", "eval", config, "--url", server.url), tmp_path)
        terminal.shows("evaluating", " 3/16")
        (tmp_path / "go").touch()
        screen = terminal.shows("exit 0")
    assert "3/16" not in screen
    assert "gated 0.000" in screen
    terminal.assert_sane()
    (log,) = tmp_path.glob("run/logs/eval/env-*.log")
    assert log.read_text().count("my key is ${OPENAI_API_KEY}") == 16


class Hub(BaseHTTPRequestHandler):
    """One model, whose download halts midway until the test lets it go on."""

    files = {"config.json": b"{}", "model.safetensors": bytes(40_000_000), "onnx/model.safetensors": b""}

    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        listed = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in self.files.items()]
        about = {"id": "some/model", "sha": "1" * 40, "siblings": [{"rfilename": path} for path in self.files]}
        body = self.files[name] if name else json.dumps(listed if "/tree/" in self.path else about).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.send_header("etag", hashlib.sha256(name.encode()).hexdigest())
        self.send_header("x-repo-commit", "1" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:25_000_000])
        if len(body) > 25_000_000:
            self.server.go_on.wait()
            with suppress(OSError):
                self.wfile.write(body[25_000_000:])

    def log_message(self, *_):
        pass


def test_a_download_shows_progress_and_ctrl_c_ends_it(terminal, tmp_path):
    program = (
        "from inflight_rl.launch.download import download_model\n"
        "from orchestrator.scheduling.reporting.bars import showing_progress\n"
        "with showing_progress(): download_model('some/model'); download_model('some/model')"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.go_on = threading.Event()
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0}
        variables |= {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_DOWNLOAD_TIMEOUT": 600}
        terminal.start([sys.executable, "-c", program], tmp_path, **variables)
        try:
            terminal.shows("downloading some/model ━", "/40 MB")
            terminal.tmux("send-keys", "C-c")
            terminal.shows("exit 130")
        finally:
            hub.go_on.set()
        variables = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        again = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
        hub.shutdown()
    assert again.stderr.count("downloading") == 1  # the second call finds it in the cache
    assert {path.name for path in tmp_path.glob("hub/*/snapshots/*/*")} == {"config.json", "model.safetensors"}
