"""An OpenEnv server, unchanged, behind our interface."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import httpx

from contracts.records import Message
from inflight_common.errors import ConfigError
from inflight_common.extras import install_command
from inflight_common.host.network import free_port
from inflight_common.user_code import named_function
from orchestrator.worker.envs.blocking import Awaited
from orchestrator.worker.envs.interface import Environment, Episode, Example, Examples, LimitError, Policy, Reply, Score
from orchestrator.worker.envs.openenv import dialogue
from orchestrator.worker.envs.openenv.sessions import InvalidActionError, Session, Sessions, StepResult
from orchestrator.worker.envs.remote.arguments import Count, Url, exactly_one, read_rows, require
from orchestrator.worker.envs.remote.servers import FrameworkError, LocalServers, await_server

_FIRST_HELD_OUT_SEED = 1_000_000_000
Resets = Count | str | list[dict[str, Any]]


@dataclass(slots=True)
class _EpisodeState:
    step: StepResult  # the latest
    rewards: list[float] = field(default_factory=list)
    invalid_actions: int = 0


@dataclass(kw_only=True)
class OpenEnvEnvironment(Environment):
    """Its fields are its keys in `args`."""

    url: Url | None = None
    app: str | None = None
    folder: str = "."
    resets: Resets = 10_000
    held_out: Resets = 100
    system_prompt: str | None = None
    render: str | None = None
    parse: str | None = None
    reward: Literal["sum", "last"] = "sum"
    invalid_action_reward: float = 0.0

    def __post_init__(self) -> None:
        exactly_one(url=self.url, app=self.app)
        if self.app:
            require("openenv", f"Add the server's package to venv.install, or run: {install_command('openenv')}")
            if not Path(self.folder).is_dir():
                raise ConfigError(f"args.folder: there is no folder {self.folder}.")
        self._url = (self.url or f"http://127.0.0.1:{free_port()}").rstrip("/")
        self._train = _examples(self.resets, 0)
        # Held-out seeds mean nothing to an environment whose episodes are listed.
        listed_only = not isinstance(self.resets, int) and isinstance(self.held_out, int)
        self._held_out = [] if listed_only else _examples(self.held_out, _FIRST_HELD_OUT_SEED)
        self._render = Awaited(named_function("args.render", self.render)) if self.render else None
        self._parse = Awaited(named_function("args.parse", self.parse)) if self.parse else None
        self.reward_weights = {"env_reward": 1.0}
        if self.invalid_action_reward:
            self.reward_weights["invalid_actions"] = self.invalid_action_reward
        self._servers = LocalServers()
        self._sessions = Sessions(self._url)

    def examples(self, held_out: bool) -> Examples:
        return self._held_out if held_out else self._train

    async def start(self) -> None:
        if self.app:
            address = ["--host=127.0.0.1", f"--port={httpx.URL(self._url).port}"]
            # No pings, since a worker that is busy may answer them late.
            argv = [sys.executable, "-P", "-m", "uvicorn", *address, "--log-level=warning", "--ws-ping-interval=0"]
            self._servers.spawn(self.app, self._url, [*argv, "--", self.app], Path(self.folder), {})
            await self._servers.await_all()
        else:
            await await_server(self._url)
        try:
            async with httpx.AsyncClient(timeout=60, follow_redirects=True, trust_env=False) as client:
                schemas = (await client.get(f"{self._url}/schema")).raise_for_status().json()
            self._schema = dialogue.ActionSchema(schemas["action"])
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise ConfigError(f"{self._url} gives no action schema, so it is no OpenEnv server: {error!r}") from None

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        async with self._sessions.reset(example["reset"]) as (session, first):
            if first.done:
                raise FrameworkError(f"the episode was over at its reset: {first.observation}")
            tools = []
            if self._schema.has_tools and not self.parse:  # a session's tools may depend on its reset
                listed = await session.ask("step", {"type": "list_tools"})
                tools = [dialogue.chat_tool(tool) for tool in listed.observation["tools"]]
            system = self._schema.instructions() if self.system_prompt is None else self.system_prompt
            messages: list[Message] = [{"role": "system", "content": system}] if system else []
            messages.append({"role": "user", "content": await self._text(first.observation)})
            episode = Episode(messages, state := _EpisodeState(first))
            while not state.step.done:
                try:
                    reply = await policy.chat(messages, tools=tools)
                except LimitError:
                    break
                calls = reply.message.get("tool_calls") if tools else None
                messages.append({**reply.message, "content": reply.text})
                if tools and not calls:
                    break
                for call in calls or [None]:
                    if not state.step.done:
                        text = await self._act(session, episode, reply, call)
                        role = {"role": "tool", "tool_call_id": call["id"]} if call else {"role": "user"}
                        messages.append({**role, "content": text})
        return episode

    async def _act(self, session: Session, episode: Episode, reply: Reply, call: dict[str, Any] | None) -> str:
        """Take one action, and return what the model is told of it."""
        state: _EpisodeState = episode.state
        try:
            action = dialogue.tool_action(call) if call else await self._action(reply)
            state.step = await session.ask("step", action)
        except InvalidActionError as error:
            state.invalid_actions += 1
            episode.tool_errors += call is not None
            return f"Invalid action: {error}"
        if state.step.reward is not None:
            state.rewards.append(state.step.reward)
        if call is None:
            return await self._text(state.step.observation)
        text, went_wrong = dialogue.tool_output(state.step.observation)
        episode.tool_errors += went_wrong
        return text

    async def _action(self, reply: Reply) -> dict[str, Any]:
        if reply.reasoning and not reply.content:
            raise InvalidActionError("the reply has only thinking")
        if self._parse is None:
            return self._schema.parse(reply.content)
        if (action := await self._parse(reply.text)) is None:
            raise InvalidActionError("the reply names none")
        return dict(action)

    async def _text(self, observation: dict[str, Any]) -> str:
        return str(await self._render(observation)) if self._render else dialogue.observation_text(observation)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        return [self._score(episode.state) for episode in episodes]

    def _score(self, state: _EpisodeState) -> Score:
        # An episode that was cut short has earned nothing yet. One that ended has lost its reward; NaN comes as null.
        if state.step.done and not state.rewards:
            raise FrameworkError("the episode ended, and none of its steps gave a reward")
        earned = float(sum(state.rewards if self.reward == "sum" else state.rewards[-1:]))
        components = {"env_reward": earned, "invalid_actions": state.invalid_actions, "done": float(state.step.done)}
        return Score(earned + self.invalid_action_reward * state.invalid_actions, components)

    async def close(self) -> None:
        self._servers.close()


def _examples(resets: Resets, first_seed: int) -> list[Example]:
    if isinstance(resets, int):
        resets = [{"seed": first_seed + offset} for offset in range(resets)]
    return [{"reset": arguments} for arguments in (read_rows(resets) if isinstance(resets, str) else resets)]
