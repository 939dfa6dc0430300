"""Two turns, whose first reply goes back to the model as reasoning. No group's rewards are constant."""

from orchestrator.worker.envs.interface import Environment, Episode, Score


class Thinker(Environment):
    def examples(self, held_out):
        return [{"example_id": index, "split": held_out} for index in range(8)]

    async def rollout(self, example, policy):
        messages = [{"role": "user", "content": "a"}]
        thought = (await policy.chat(messages)).text
        messages += [{"role": "assistant", "content": f"<think>{thought}</think>b"}, {"role": "user", "content": "c"}]
        return Episode([*messages, (await policy.chat(messages)).message])

    def needs_group(self, example):
        return True

    async def score(self, example, episodes):
        return [Score(index % 2) for index in range(len(episodes))]


load_environment = Thinker
