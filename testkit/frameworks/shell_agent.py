"""The smallest agent that runs inside a Harbor sandbox: it asks the model once, and runs the reply."""

from harbor.agents.installed.base import BaseInstalledAgent

_SCRIPT = r"""reply=$(curl -sS --noproxy '*' -H "x-api-key: $ANTHROPIC_API_KEY" "$ANTHROPIC_BASE_URL/v1/messages" \
  -d "{\"messages\": [{\"role\": \"user\", \"content\": \"$TASK\"}]}")
bash -c "$(sed 's/.*"text":"\([^"]*\)".*/\1/' <<<"$reply")"
"""


class ShellAgent(BaseInstalledAgent):
    @staticmethod
    def name():
        return "shell"

    async def install(self, environment):
        pass

    async def run(self, instruction, environment, context):
        await self.exec_as_agent(environment, _SCRIPT, env={"TASK": instruction.strip()})
