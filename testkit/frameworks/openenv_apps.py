"""Two OpenEnv servers: a guessing game, and a counter behind MCP tools."""

import os
from typing import Literal

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

LETTERS = "abcd"


class Guess(Action):
    letter: Literal["a", "b", "c", "d"]


class Hint(Observation):
    hint: str


class Guessing(Environment):
    """Each of two guesses costs 0.25 if it is wrong. A right one earns 1."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=0, fault=None, **_):
        self._secret, self._fault, self._guesses = LETTERS[seed % 4], fault, 0
        return Hint(hint="guess", metadata={"secret": self._secret})

    def step(self, action, **_):
        if self._fault == "raise":
            raise KeyError("the board is lost")
        if self._fault == "bad_observation":
            return Hint(hint=404)
        if self._fault == "crash":
            os._exit(3)
        self._guesses += 1
        won = action.letter == self._secret
        reward = float("nan") if self._fault == "nan" else 1.0 if won else -0.25
        hint = "right" if won else "later" if self._secret > action.letter else "earlier"
        return Hint(hint=hint, reward=reward, done=won or self._guesses == 2)


class Counter(MCPEnvironment):
    """Earns 1, and ends, at a total of 5."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        self._total, tools = 0, FastMCP("counter")

        @tools.tool
        def add(n: int) -> str:
            """Add to the total."""
            self._total += n
            return f"total {self._total}"

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"task": "reach 5"})

    def _step_impl(self, action, **_):
        raise TypeError(action)

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.done = self._total == 5
        observation.reward = float(observation.done)
        return observation


guessing = create_app(Guessing, Guess, Hint, max_concurrent_envs=3)
both = FastAPI()
both.mount("/guessing", guessing)
both.mount("/counter", create_app(Counter, CallToolAction, CallToolObservation, max_concurrent_envs=8))
