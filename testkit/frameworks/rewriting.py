"""A plain async function whose second call sees a summary in place of the first."""

from inflight_rl.env import Env


async def rollout(example, policy):
    first = await policy.chat(example["prompt"])
    await policy.chat([{"role": "user", "content": f"you said {first.text[:1]}"}])


def load_environment():
    examples = [{"prompt": letter, "answer": letter} for letter in "abcd"]
    return Env(examples=examples, rollout=rollout, rewards={"echoed": lambda reply, answer: float(reply == answer)})
