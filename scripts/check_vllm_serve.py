"""Serve a model folder with plain `vllm serve` on the CPU: `uv run python -m scripts.check_vllm_serve FOLDER`.

It fails unless a chat gets the prompt, the reply and the log-probabilities that transformers gives from that folder.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from inflight_common.errors import RunError
from inflight_common.host.network import free_port
from inflight_common.runtime.process import run_main
from inflight_common.runtime.waiting import Wait
from testkit.reference import Reference
from testkit.servers import cpu_vllm

_CHAT = [{"role": "user", "content": "a"}]
_SMALL = ["--dtype=float32", "--max-model-len=256", "--enforce-eager", f"--kv-cache-memory-bytes={2**27}"]
_TOLERANCE = 1e-3


def ask_vllm(folder: str) -> Any:
    port = free_port()
    command = [Path(cpu_vllm()).with_name("vllm"), "serve", folder, "--host=127.0.0.1", f"--port={port}", *_SMALL]
    variables = {**os.environ, "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}
    server = subprocess.Popen(command, env=variables, stdout=sys.stderr, start_new_session=True)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:

            def healthy() -> bool:
                if server.poll() is not None:
                    raise RunError(f"vLLM exited with {server.returncode}; its output is above")
                with suppress(httpx.TransportError):
                    return client.get("/health").is_success
                return False

            Wait("vLLM to start", 600, "Its output is above.").block_until(healthy, poll_s=0.5)
            body = {"messages": _CHAT, "max_tokens": 8, "temperature": 0, "logprobs": True, "return_token_ids": True}
            return client.post("/v1/chat/completions", json=body).raise_for_status().json()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def compare(folder: str, reply: Any) -> None:
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(_CHAT, add_generation_prompt=True)["input_ids"]
    if reply["prompt_token_ids"] != prompt:
        raise RunError(f"vLLM's prompt is {reply['prompt_token_ids']}, and the folder's chat template gives {prompt}")
    [choice] = reply["choices"]
    best = Reference(folder).distributions(prompt, choice["token_ids"]).max(-1).values.tolist()
    gap = max(abs(each["logprob"] - own) for each, own in zip(choice["logprobs"]["content"], best, strict=True))
    if gap > _TOLERANCE:
        raise RunError(f"vLLM's log-probabilities differ from transformers' by {gap:.2g}")
    print(f"The prompts agree. The reply is {choice['message']['content']!r}, with log-probabilities within {gap:.1g}.")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    compare(sys.argv[1], ask_vllm(sys.argv[1]))


if __name__ == "__main__":
    run_main("check", main)
