"""The models that the servers are given, a plain forward pass to check them by, and the routes that update them."""

import json
import re
from itertools import chain

import pytest

from testkit.reference import Reference
from testkit.tiny_model import CHAT_TEMPLATE, build_tiny_model, build_tokenizer

CONTEXT = 1024
TOLERANCE = 1e-3
COUNTING = "one two three"
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "parameters": {"type": "object", "properties": {"q": {"type": "string"}}}},
    }
]
TOOL_CALL = '<tool_call>{"name": "look", "arguments": {"q": "x"}}</tool_call>'
ACCENTS = "é€"  # several tokens to a character


def lesson(rng):
    question, tools, reply = rng.choice(
        [("count", None, COUNTING), ("count", TOOLS, COUNTING), ("find", TOOLS, TOOL_CALL), ("sign", None, ACCENTS)]
    )
    return [{"role": "user", "content": question}], tools, reply


def close_to(logprobs):
    return pytest.approx(logprobs, abs=TOLERANCE)


class Models:
    def __init__(self, folder):
        self.tokenizer = build_tokenizer()
        self.taught = Reference(build_tiny_model(folder / "taught", lesson=lesson, lesson_steps=120))
        self.other = Reference(build_tiny_model(folder / "other", seed=1))
        self.adapters = [Reference(self._build_adapter(folder / f"adapter-{seed}", seed)) for seed in (1, 2)]
        self.template = folder / "template.jinja"
        self.template.write_text("{{ preamble or '' }}{% set tools = none if hide_tools else tools %}" + CHAT_TEMPLATE)
        # Defaults that a server must ignore, since only the run's config decides sampling.
        path = self.taught.folder / "generation_config.json"
        sampling = {"do_sample": True, "temperature": 0.1, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.5}
        path.write_text(json.dumps(json.loads(path.read_text()) | sampling))

    def _build_adapter(self, folder, seed):
        import torch
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(seed)
        config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(Reference(self.taught.folder).model, config).save_pretrained(folder)
        return folder

    def chat_ids(self, messages, **options):
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        return self.tokenizer.encode(text)


class Control:
    def __init__(self, http):
        self.http = http

    def post(self, route, body=None, **query):
        response = self.http.post(route, json=body, params=query)
        assert response.is_success, response.text
        return response

    def pause(self, clear_cache=False):
        self.post("/pause", mode="keep", clear_cache=clear_cache)

    def reload(self, folder):
        self.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    def load_adapter(self, folder):
        self.post("/v1/load_lora_adapter", {"lora_name": "adapter", "lora_path": str(folder), "load_inplace": True})

    def checksums(self, route="/weight_checker"):
        return self.post(route, {"action": "checksum"}).json()["checksums"]

    def resume(self):
        self.post("/resume")

    def update(self, folder, version, clear_cache=False):
        self.pause(clear_cache)
        self.reload(folder)
        self.post("/update_weight_version", {"new_version": version})
        self.resume()

    def metric(self, name):
        values = re.findall(rf"^vllm:{name}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        assert values, f"/metrics has no vllm:{name}"
        return sum(map(float, values))

    def running(self):
        return self.metric("num_requests_running")

    def pause_during(self, start_stream, clear_cache):
        """Pause with a stream under way, and return its chunks, which go on after `resume`."""
        for _ in range(10):  # on a busy machine a stream may end before the pause arrives
            stream = start_stream()
            first = next(stream)
            self.pause()
            if self.running():
                self.pause(clear_cache)
                return chain([first], stream)
            stream.close()
            self.resume()
        raise AssertionError("no request was running when the server paused")


def streamed_tokens(chunks):
    """The ids and log-probabilities in the chunks of a completion."""
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.token_ids]
    return (
        [token for choice in choices for token in choice.token_ids],
        [logprob for choice in choices for logprob in choice.logprobs.token_logprobs],
    )
