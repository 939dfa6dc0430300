"""Servers that only sleep, all in one process: `server.py COUNT TOKENS` prints their ports.

A reply has the shape and size of vLLM's, and is encoded once, so that the servers are never the limit. They note when
each call came and went. `POST /round` returns those times, and sets the mean sleep of the next calls.
"""

import asyncio
import gc
import random
import sys
import time

import httptools
import msgspec
import uvloop

from inflight_common.host.open_files import raise_open_file_limit
from testkit.sleeping_server import App

PROMPT_TOKENS = 128
_TURN = ["<|im_start|>", "<|im_end|>"]
_WORDS = [" the", " of", " number", " is", ",", " so", " we", " get", ".", " answer", " 4", " and", " step", " that"]


def _reply(tokens: int, last_word: str) -> list[bytes]:
    """The parts before and after the label of the weights."""
    words = [*random.choices(_WORDS, k=tokens - 1), last_word]
    entries = [
        {"token": word, "logprob": -random.expovariate(2), "bytes": list(word.encode()), "top_logprobs": []}
        for word in words
    ]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(words), "refusal": None, "tool_calls": []},
        "logprobs": {"content": entries},
        "finish_reason": "stop",
        "token_ids": random.choices(range(50_000), k=tokens),
        "weight_versions": [{"version": "@", "start": 0, "end": tokens}],
    }
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens, "total_tokens": PROMPT_TOKENS + tokens}
    reply = {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": "sleeper", "choices": [choice]}
    reply |= {"usage": usage, "prompt_token_ids": list(range(1000, 1000 + PROMPT_TOKENS))}
    reply["prompt_text"] = f"{_TURN[0]}user\n{_WORDS[0] * PROMPT_TOKENS}{_TURN[1]}\n{_TURN[0]}assistant\n"
    return msgspec.json.encode(reply).split(b"@")


class Calls:
    def __init__(self, tokens: int) -> None:
        self.replies = [_reply(tokens, " yes"), _reply(tokens, " no")]
        self.context = PROMPT_TOKENS + tokens
        self.mean_s, self.came, self.went = 0.0, [], []

    def next_round(self, mean_s: float) -> dict[str, list[float]]:
        times = {"came": self.came, "went": self.went}
        self.mean_s, self.came, self.went = mean_s, [], []
        return times


class Connection(asyncio.Protocol):
    def __init__(self, controls: App, calls: Calls) -> None:
        self._controls, self._calls = controls, calls
        self._parser, self._path, self._body = httptools.HttpRequestParser(self), "", b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, url):
        self._path, self._body = url.decode().partition("?")[0], b""

    def on_body(self, part):
        self._body += part

    def on_message_complete(self):
        if self._path == "/v1/chat/completions":
            self._calls.came.append(time.monotonic())
            asyncio.get_running_loop().call_later(self._calls.mean_s * random.uniform(0.5, 1.5), self._complete)
        elif self._path == "/v1/models":  # with this and /tokenize, a call takes the same path as on vLLM
            self._send(msgspec.json.encode({"data": [{"id": "sleeper", "max_model_len": self._calls.context}]}))
        elif self._path == "/tokenize":
            self._send(msgspec.json.encode({"tokens": [1, 2], "token_strs": _TURN}))
        elif self._path == "/round":
            self._send(msgspec.json.encode(self._calls.next_round(float(self._body))))
        else:
            self._task = asyncio.ensure_future(self._control())

    def _complete(self):
        self._calls.went.append(time.monotonic())
        self._send(self._controls.state["label"].encode().join(random.choice(self._calls.replies)))

    async def _control(self):
        _, reply = await self._controls.answer(self._path, msgspec.json.decode(self._body or b"{}"))
        self._send(msgspec.json.encode(reply))

    def _send(self, body):
        if not self._transport.is_closing():
            head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
            self._transport.writelines([head, body])


async def serve(count: int, tokens: int) -> None:
    calls, ports = Calls(tokens), []
    for controls in [App() for _ in range(count)]:
        server = await asyncio.get_running_loop().create_server(
            lambda controls=controls: Connection(controls, calls), "127.0.0.1", 0, backlog=8192
        )
        ports.append(server.sockets[0].getsockname()[1])
    gc.disable()
    print(ports, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    raise_open_file_limit()
    uvloop.run(serve(*map(int, sys.argv[1:])))
