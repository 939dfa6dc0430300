"""A plain loop over verifiers' `run_group`. It runs in a virtual environment of its own, and imports nothing of ours.

For each line of settings it makes a run, and prints the CPU seconds. It has uvloop, a calmed garbage collector and
the `openai` client's aiohttp transport, which is cheaper than its httpx one. It neither copies out the tokens that it
asked for, nor stores anything.
"""

import asyncio
import gc
import json
import resource
import sys
import time

import httpx
import openai
import uvloop
import verifiers as vf
from environment import load_environment


async def run(env, url, slots, rollouts, size, tokens):
    dataset, groups = env.get_dataset(), iter(range(rollouts // size))
    sampling = {"max_tokens": tokens, "logprobs": True, "extra_body": {"return_token_ids": True}}

    async def loop():
        for number in groups:
            example = dataset[number % len(dataset)]
            for output in await env.run_group([example] * size, client, "sleeper", sampling):
                assert not output.get("error"), output["error"]
                assert output["token_usage"]["output_tokens"] == tokens

    http = openai.DefaultAioHttpClient(limits=httpx.Limits(max_connections=slots, max_keepalive_connections=slots))
    client = vf.OpenAIChatCompletionsClient(openai.AsyncOpenAI(base_url=url, api_key="none", http_client=http))
    started_s = time.process_time()
    await asyncio.gather(*(loop() for _ in range(slots // size)))
    cpu_s = time.process_time() - started_s
    await client.close()
    return cpu_s


def main():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000 if most < 0 else most, most))
    env = load_environment()
    gc.set_threshold(50_000, 20, 20)
    for line in sys.stdin:
        gc.collect()
        gc.freeze()
        print(uvloop.run(run(env, **json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
