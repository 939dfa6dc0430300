"""One task with a tool, written in each way that users write environments."""

from inflight_rl.env import Env
from testkit.tiny_model import LETTERS

TOOLS = [{"type": "function", "function": {"name": "look"}}]


def look() -> str:
    """Have a look."""
    return "seen"


async def forgetful(example, policy):
    """Rewrites its history before the last call."""
    first = await policy.chat(example["prompt"], tools=TOOLS)
    await policy.chat([*example["prompt"], first.message, {"role": "tool", "content": look()}], tools=TOOLS)
    await policy.complete("<|im_start|>user\nsummary<|im_end|>\n<|im_start|>assistant\n")


def agent(example, policy):
    from openai import OpenAI

    endpoint, messages = policy.endpoint(), example["prompt"]
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        while True:
            with client.chat.completions.stream(
                model="any", messages=messages, temperature=0, extra_body={"tools": TOOLS}
            ) as stream:
                messages.append(said := stream.get_final_completion().choices[0].message)
            if not said.tool_calls:
                return
            messages += [{"role": "tool", "tool_call_id": call.id, "content": look()} for call in said.tool_calls]


def rollout_func(prompts, trainer):
    generate, messages = trainer.vllm_generation.vllm_client.chat, [{"role": "user", "content": prompts[0]}]
    first = generate([messages], tools=TOOLS)
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}
    second = generate([[*messages, called, {"role": "tool", "content": look()}]], tools=TOOLS)
    seen = trainer.processing_class.encode(look())
    ids, logprobs = ((first[key][0], second[key][0]) for key in ("completion_ids", "logprobs"))
    return {
        "prompt_ids": first["prompt_ids"],
        "completion_ids": [ids[0] + seen + ids[1]],
        "logprobs": [logprobs[0] + [0.0] * len(seen) + logprobs[1]],
        "env_mask": [[1] * len(ids[0]) + [0] * len(seen) + [1] * len(ids[1])],
    }


def looked(completion=(), messages=()):
    return any(message["role"] == "tool" for message in completion or messages)


def load_environment(kind):
    if kind == "trl":
        return Env(list(LETTERS), rollout_func=rollout_func, rewards={"looked": lambda messages: looked(messages)})
    if kind != "verifiers":
        return Env(list(LETTERS), rollout={"plain": forgetful, "agent": agent}[kind], rewards=looked)
    import verifiers as vf
    from datasets import Dataset

    rows = Dataset.from_list([{"question": letter, "answer": letter} for letter in LETTERS])
    return vf.ToolEnv(dataset=rows, tools=[look], rubric=vf.Rubric([looked]), max_turns=3)
