"""Plays an environment with replies that are fixed in advance, and provides what the packages need."""

import json
import sys
import tomllib
from importlib.util import find_spec

from orchestrator.worker.envs.interface import Reply
from orchestrator.worker.envs.thinking import Parts, split_thinking
from testkit import ROOT
from testkit.installing import run_uv


class ScriptedPolicy:
    """A reply is text, or a list of (tool name, arguments). The last one repeats."""

    step, evaluation = 7, False

    def __init__(self, replies):
        self._replies = list(replies)
        self.offered, self.transcript = [], []

    async def chat(self, messages, *, tools=(), stop=()):
        self.offered = tools
        said = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        said = said(messages) if callable(said) else said
        reply = self._reply(said)
        self.transcript = [*messages, reply.message]
        return reply

    def _reply(self, said):
        if isinstance(said, str):
            return Reply({"role": "assistant", "content": said}, "stop", 1, 1, [], [], [], split_thinking(said))
        calls = [
            {"id": f"call-{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for index, (name, arguments) in enumerate(said)
        ]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
        return Reply(message, "tool_calls", 1, 1, [], [], [], Parts(None, ""))


async def play(env, example, *replies):
    """The score of one rollout."""
    episode = await env.rollout(example, ScriptedPolicy(replies))
    return (await env.score(example, [episode]))[0]


def question(example):
    return example["prompt"][-1]["content"]


def provide_reasoning_gym():
    """Where the extra is not installed, fetch it but for pycosat, which needs a C compiler and serves one task."""
    if find_spec("reasoning_gym"):
        return
    folder = ROOT / ".venv-reasoning-gym" / sys.implementation.cache_tag
    if not (folder / "pycosat.py").exists():
        extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
            "reasoning-gym"
        ]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "left-out.txt").write_text("pycosat\n")
        options = ["--no-config", "--python", sys.executable, "--target", folder, "--excludes", folder / "left-out.txt"]
        run_uv("pip", "install", *options, *extra)
        (folder / "pycosat.py").touch()  # reasoning-gym imports it whatever the task
    sys.path.append(str(folder))
