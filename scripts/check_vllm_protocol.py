"""Check our requests against the vLLM that the extra installs: `uv run python -m scripts.check_vllm_protocol`.

That release can't serve on a CPU, but its protocol classes load beside the CPU build's dependencies.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import anyio

from contracts.config import Config
from inference.vllm.command import build_command
from inference.vllm.installation import Installation
from inflight_common.http import Connections
from inflight_rl.env import image
from orchestrator.worker.calls.routing import CallError
from scripts.install_cpu_vllm import find_uv, run
from testkit.envs.pictures import noise
from testkit.seeing_families import build_seeing
from testkit.servers import Server, cpu_vllm, running_server
from testkit.workers import policy_on

VERSION = "0.35.0"


async def requests_of_workers(server: Server, folder: Path) -> list[dict[str, Any]]:
    sent, post = [], Connections.post

    async def record(self: Connections, url: str, body: bytes, *headers: bytes) -> tuple[int, bytes]:
        sent.append({"path": url.removeprefix(server.root), "body": json.loads(body)})
        return (400, b"") if url.endswith("completions") else await post(self, url, body, *headers)

    shown = [image(noise(0)), {"type": "text", "text": "what"}]
    messages = [{"role": "user", "content": shown}, {"role": "tool", "tool_call_id": "1", "content": shown}]
    with mock.patch.object(Connections, "post", record):
        for sampling in ({}, {"top_p": 0.8, "top_k": 128}, {"evaluation": True}):
            policy = policy_on(server, folder, max_seq_len=250, lineage="run", **sampling)
            for call in (policy.chat(messages), policy.complete("what", stop=["."])):
                with suppress(CallError):
                    await call
    return sent


def flags(model: Path) -> list[str]:
    config = {
        "output_dir": "run",
        "max_steps": 1,
        "model": {"name": str(model), "max_seq_len": 256, "image_options": {"do_image_splitting": False}},
        "trainer": {"router_replay": True},
    }
    words = build_command(Config.model_validate(config), Installation(cpu_vllm(), VERSION, on_cpu=True)).words
    return words[words.index("serve") + 1 :]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = build_seeing("idefics3", folder / "model")
        with running_server(model, folder) as server:
            sent = {"requests": anyio.run(requests_of_workers, server, folder), "flags": flags(model)}
        options = ["--quiet", "--no-deps", f"--python={cpu_vllm()}", f"--target={folder / 'wheel'}"]
        run(find_uv(), "pip", "install", *options, f"vllm=={VERSION}")
        judged = subprocess.run(
            [cpu_vllm(), "-P", Path(__file__).with_name("vllm_protocol_judge.py")],
            input=json.dumps(sent).encode(),
            env=os.environ | {"PYTHONPATH": str(folder / "wheel"), "VLLM_TARGET_DEVICE": "cpu"},
            timeout=600,
        )
    sys.exit(judged.returncode)


if __name__ == "__main__":
    main()
