"""Two turns, whose first reply goes back to the model as reasoning."""

from inflight_rl.env import Env


async def rollout(example, policy):
    messages = [{"role": "user", "content": "a"}]
    thought = (await policy.chat(messages)).text
    messages += [{"role": "assistant", "content": f"<think>{thought}</think>b"}, {"role": "user", "content": "c"}]
    await policy.chat(messages)
    return str(policy.index % 2)  # so that no group is constant


def load_environment():
    return Env(["a"] * 8, rollout=rollout, rewards=lambda reply: int(reply))
