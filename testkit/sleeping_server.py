"""A server that only sleeps, for timing and for injecting faults: `python -m testkit.sleeping_server PORT`.

A prompt that is a number is the seconds to sleep. The reply's text is the label of the weights at that moment.
A second argument is the most calls that it runs at once.
"""

import asyncio
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import msgspec
import uvicorn

from inflight_common.host.network import free_port
from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait
from testkit.processes import ending_with_us


class App:
    def __init__(self, at_once=2**30):
        self._places, self._running = asyncio.Semaphore(at_once), 0
        self.state = {"label": "default", "statuses": [], "sleep_s": 0.0, "calls": 0, "loaded": [], "salts": {}}
        # A route may fail with a status, or "hang". `routes` are the latest that were asked for.
        self.state |= {"faults": {}, "paused": False, "routes": [], "metrics": ""}

    async def __call__(self, scope, receive, send):
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body", False)
        status, reply = await self.answer(scope["path"], msgspec.json.decode(body or b"{}"))
        content = reply.encode() if isinstance(reply, str) else msgspec.json.encode(reply)
        await send(
            {"type": "http.response.start", "status": status, "headers": [(b"content-length", b"%d" % len(content))]}
        )
        await send({"type": "http.response.body", "body": content})

    async def answer(self, path, request):
        state = self.state
        if path not in ("/v1/chat/completions", "/state"):
            state["routes"] = [*state["routes"][-20:], path]
        if fault := state["faults"].get(path):
            await asyncio.sleep(3600 if fault == "hang" else 0)
            return fault, {"error": {"message": "injected"}}
        if path == "/v1/chat/completions":
            if state["statuses"]:
                return state["statuses"].pop(0), {"error": {"message": "injected"}}
            return 200, await self.chat(request)
        if path == "/v1/completions":
            scores = [None, *({str(token): {"logprob": -1.0}} for token in request["prompt"][1:])]
            return 200, {"choices": [{"prompt_logprobs": scores}]}
        if path == "/metrics":
            return 200, state["metrics"] or f'vllm:num_requests_running{{engine="0"}} {float(self._running)}'
        if path == "/weight_checker":
            return 200, {"checksums": {"dp0:weight": "".join(state["loaded"][-1:])}}
        if path in ("/pause", "/resume"):
            state["paused"] = path == "/pause"
        elif path == "/update_weight_version":
            state["label"] = request["new_version"]
        elif path == "/collective_rpc":
            state["loaded"].append(request["kwargs"]["weights_path"])
        elif path == "/state":
            state.update(request)
            return 200, state
        return 200, {"data": [{"id": "sleeper"}], "weight_version": state["label"]}

    async def chat(self, request):
        state, first = self.state, self.state["label"]
        state["calls"] += 1
        try:
            sleep_s = float(request["messages"][-1]["content"])
        except ValueError:
            sleep_s = state["sleep_s"]
        self._running += 1
        async with self._places:
            await asyncio.sleep(sleep_s)
        self._running -= 1
        state["salts"][request.get("cache_salt", "")] = first
        choice = {
            "message": {"role": "assistant", "content": state["label"]},
            "finish_reason": "stop",
            "token_ids": [2],
            "logprobs": {"content": [{"logprob": -1.0}]},
            "weight_versions": [{"version": first}, {"version": state["label"]}],
        }
        return {"choices": [choice], "prompt_token_ids": [1]}


class SleepingServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.start()

    def start(self):
        command = python_command("testkit.sleeping_server", str(self.port))
        self.process = subprocess.Popen(command, preexec_fn=ending_with_us(), start_new_session=True)

    def state(self, **changes):
        def answered():
            with suppress(httpx.TransportError):
                replies.append(httpx.post(self.url.replace("/v1", "/state"), json=changes, trust_env=False).json())
            return replies

        replies = []
        Wait("the sleeping server", 60, "").block_until(answered)
        return replies[0]

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def sleeping_servers(count=1, **state):
    servers = [SleepingServer() for _ in range(count)]
    try:
        for server in servers:
            server.state(**state)
        yield servers
    finally:
        for server in servers:
            server.kill()


if __name__ == "__main__":
    app = App(*map(int, sys.argv[2:]))
    uvicorn.run(app, port=int(sys.argv[1]), lifespan="off", log_level="error", backlog=8192, interface="asgi3")
