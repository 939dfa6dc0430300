"""Rewards the share of letters in a reply, so that even random weights get a gradient at every step."""

from orchestrator.worker.envs.interface import Score
from testkit.envs.echo import Echo


class Letters(Echo):
    reward_weights = {}

    async def score(self, example, episodes):
        replies = [episode.messages[-1]["content"] or " " for episode in episodes]
        return [Score(sum(map(str.isalpha, reply)) / len(reply), {}) for reply in replies]


load_environment = Letters
