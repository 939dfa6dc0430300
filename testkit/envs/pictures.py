"""Two turns, the second after a tool's result. The reward is a hash of the replies, so any model has a gradient."""

import random
import zlib

from PIL import Image

from inflight_rl.env import Env, image


def noise(seed, size=(24, 16)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def load_environment(images=True):
    def content(text, seed, size):
        return [image(noise(seed, size)), {"type": "text", "text": text}] if images else text

    async def rollout(example, policy):
        messages = [{"role": "user", "content": content("what", example["seed"], (24, 16))}]
        first = (await policy.chat(messages)).text
        # Rollouts that agree in all their ids may differ in this image.
        result = {"role": "tool", "content": content("then", len(first) % 2, (16, 32))}
        return first + (await policy.chat([*messages, {"role": "assistant", "content": "so"}, result])).text

    def hashed(reply):
        return zlib.crc32(reply.encode()) / 2**32

    return Env([{"seed": seed} for seed in range(10, 26)], rollout=rollout, rewards=[hashed])
