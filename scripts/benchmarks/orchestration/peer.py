"""A plain loop over verifiers' `run_group`. It runs in a virtual environment of its own, and imports nothing of ours.

For each line of settings it makes a run, and prints the CPU seconds. It has uvloop, a calmed garbage collector and
either transport of the `openai` client. It neither copies out the tokens that it asked for, nor stores anything.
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


def clients(transport, url, loops, size):
    """One for each loop. httpx looks at all of a pool's connections on every request, so small pools are cheaper."""

    def client(kind, connections, **options):
        http = kind(limits=httpx.Limits(max_connections=connections, max_keepalive_connections=connections), **options)
        return vf.OpenAIChatCompletionsClient(openai.AsyncOpenAI(base_url=url, api_key="none", http_client=http))

    if transport == "httpx":
        return [client(httpx.AsyncClient, size, verify=False, timeout=600) for _ in range(loops)]
    return [client(openai.DefaultAioHttpClient, loops * size)] * loops


async def run(env, transport, url, slots, rollouts, size, tokens):
    dataset, groups = env.get_dataset(), iter(range(rollouts // size))
    sampling = {"max_tokens": tokens, "logprobs": True, "extra_body": {"return_token_ids": True}}

    async def loop(client):
        for number in groups:
            example = dataset[number % len(dataset)]
            for output in await env.run_group([example] * size, client, "sleeper", sampling):
                assert not output.get("error"), output["error"]
                assert output["token_usage"]["output_tokens"] == tokens

    made = clients(transport, url, slots // size, size)
    started_s = time.process_time()
    await asyncio.gather(*map(loop, made))
    cpu_s = time.process_time() - started_s
    for client in set(made):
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
