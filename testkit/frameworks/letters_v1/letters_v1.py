"""A taskset for verifiers 0.4: repeat a letter. Its harness needs no process, so that rollouts are quick."""

import asyncio

import httpx
import verifiers.v1 as vf

__all__ = ["Letters", "OneReply"]


class LetterData(vf.TaskData):
    answer: str


class Case(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "case"

    @vf.tool
    def lower(self, text: str) -> str:
        """The text in lower case."""
        return text.lower()


class LetterConfig(vf.TaskConfig):
    tools: bool = False


class LettersConfig(vf.TasksetConfig):
    task: LetterConfig = LetterConfig()
    letters: str = "abcd"
    """With ! a reward function raises, and with ? none gives a reward."""


class Letter(vf.Task[LetterData, vf.State, LetterConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Case(vf.ToolsetConfig())] if config.tools else []

    @vf.reward(weight=2.0)
    async def echoed(self, trace):
        if self.data.answer == "!":
            raise KeyError("the grader broke")
        return {} if self.data.answer == "?" else float(trace.last_reply == self.data.answer)

    @vf.metric
    async def length(self, trace):
        return len(trace.last_reply)


class Letters(vf.Taskset[Letter, LettersConfig]):
    def load(self):
        return [Letter(LetterData(prompt=letter, answer=letter), self.config.task) for letter in self.config.letters]


class OneReply(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        request = {"model": ctx.model, "messages": [{"role": "user", "content": data.prompt}]}
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {secret}"}, verify=False, timeout=None) as http:
            if data.prompt == "r":  # on the Responses API, and crashing as the OpenAI Agents SDK does
                response = (await http.post(f"{endpoint}/responses", json={"model": ctx.model, "input": "r"})).json()
                return vf.ProgramResult(int(response["status"] != "completed"), "", "")
            if data.prompt == "m":  # on Anthropic's API, whose address has no version
                request |= {"max_tokens": 9, "stream": True}
                (await http.post(f"{endpoint.removesuffix('/v1')}/v1/messages", json=request)).raise_for_status()
                return vf.ProgramResult(0, "", "")
            response = (await http.post(f"{endpoint}/chat/completions", json=request)).raise_for_status()
            if response.json()["choices"][0]["message"]["content"] == "hang":
                await asyncio.Event().wait()
        return vf.ProgramResult(0, "", "")


if __name__ == "__main__":
    Case.run()
