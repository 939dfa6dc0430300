"""A verifiers 0.4 environment in which the policy plays two seats and their referee. The longer reply wins."""

import verifiers.v1 as vf

__all__ = ["Duel"]


class DuelConfig(vf.EnvConfig):
    left: vf.AgentConfig = vf.AgentConfig()
    right: vf.AgentConfig = vf.AgentConfig()
    referee: vf.AgentConfig = vf.AgentConfig()


class Duel(vf.Env[DuelConfig]):
    async def setup(self, agents):
        agents.referee.trainable = False

    async def run(self, task, agents):
        for agent in (agents.left, agents.right, agents.referee):
            await agent.run(task)

    async def finalize(self, task, episode):
        left, right, _ = episode.traces
        for own, other in ((left, right), (right, left)):
            own.record_reward("won", 1 if len(own.last_reply) > len(other.last_reply) else -1)
