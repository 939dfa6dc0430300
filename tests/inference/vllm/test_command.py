import json
from pathlib import Path

import pytest

from inference.vllm.command import build_command
from inference.vllm.installation import Installation, find_vllm
from inflight_common.errors import ConfigError
from testkit.messages import naming

pytestmark = pytest.mark.quick

FOR_CPUS = Installation("/venv/bin/python", "0.35.0+cpu", on_cpu=True)
FOR_GPUS = Installation("/venv/bin/python", "0.35.0", on_cpu=False)


def flags_of(config, vllm=FOR_CPUS):
    return dict(word.partition("=")[::2] for word in build_command(config, vllm).words if word.startswith("--"))


def test_a_cpu_always_gets_a_small_cache(configure, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "40")
    assert flags_of(configure())["--kv-cache-memory-bytes"] == str(2**30)
    assert flags_of(configure(kv_cache_gib=0.5))["--kv-cache-memory-bytes"] == str(2**29)
    assert "VLLM_CPU_KVCACHE_SPACE" not in build_command(configure(), FOR_CPUS).environment


@pytest.mark.parametrize(
    ("settings", "tensor", "data"), [({}, 1, 6), ({"tensor_parallel_size": 2}, 2, 3), ({"data_parallel_size": 2}, 1, 2)]
)
def test_copies_of_the_model_fill_the_gpus(configure, gpus, settings, tensor, data):
    gpus(6)
    flags = flags_of(configure({**settings, "gpu_memory_utilization": 0.4}), FOR_GPUS)
    assert (flags["--tensor-parallel-size"], flags["--data-parallel-size"]) == (str(tensor), str(data))
    assert (flags["--dtype"], flags["--gpu-memory-utilization"]) == ("bfloat16", "0.4")
    assert "--kv-cache-memory-bytes" not in flags


def test_asking_for_more_gpus_than_there_are_is_refused(configure, gpus):
    gpus(2)
    with pytest.raises(ConfigError, match=naming("4 GPUs", 2)):
        build_command(configure({"tensor_parallel_size": 4}), FOR_GPUS)


def test_a_cache_of_a_given_size_needs_no_share_of_the_gpu_to_be_free(configure, gpus):
    gpus(1)
    flags = flags_of(configure(kv_cache_gib=4), FOR_GPUS)
    assert (int(flags["--kv-cache-memory-bytes"]), float(flags["--gpu-memory-utilization"])) == (2**32, 0.01)
    given = configure({"gpu_memory_utilization": 0.3}, kv_cache_gib=4)
    assert flags_of(given, FOR_GPUS)["--gpu-memory-utilization"] == "0.3"


def test_no_variable_or_parser_brings_a_grammar_or_other_weights(configure, monkeypatch):
    grammars = ["VLLM_ENFORCE_STRICT_TOOL_CALLING", "VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT"]
    others = ["VLLM_TEST_FORCE_LOAD_FORMAT", "VLLM_MODEL_REDIRECT_PATH", "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"]
    for name in grammars + others:
        monkeypatch.setenv(name, "1")
    environment = build_command(configure(), FOR_CPUS).environment
    assert [environment.get(name) for name in grammars + others] == ["0", "0", None, None, None]
    assert flags_of(configure({"tool_call_parser": "mistral"}))["--tokenizer-mode"] == "hf"
    with pytest.raises(ConfigError, match="grammar"):
        build_command(configure({"reasoning_parser": "cohere_command4"}), FOR_CPUS)


def test_a_package_that_plugs_into_sampling_is_refused(configure, other_environment):
    python = other_environment("0.35.0+cpu")
    [packages] = Path(python).glob("lib/*/site-packages")
    (plugin := packages / "censor-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: censor\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.logits_processors]\nwords = censor:Words\n")
    with pytest.raises(ConfigError, match="logits processors of censor"):
        build_command(configure(), find_vllm(python))


def test_vllms_deadlines_follow_ours(configure, monkeypatch):
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "600")
    config = configure(start_timeout_s=2400.5, reload_timeout_s=3000)
    assert build_command(config, FOR_CPUS).environment["VLLM_ENGINE_READY_TIMEOUT_S"] == "2401"
    flags = flags_of(config)
    assert flags["--distributed-timeout-seconds"] == flags["--cpu-distributed-timeout-seconds"] == "3000"
    assert flags["--data-parallel-coordinator-startup-timeout-seconds"] == "2401"


def test_servers_differ_in_their_seeds_and_keep_them(configure):
    first, again, second = (flags_of(configure(port=port))["--seed"] for port in (8000, 8000, 8001))
    assert first == again != second


def test_lora_is_served_at_the_next_rank_that_vllm_takes(configure):
    assert "--enable-lora" not in flags_of(configure())
    assert flags_of(configure(trainer={"lora": {"rank": 12}}))["--max-lora-rank"] == "16"
    with pytest.raises(ConfigError, match=r"trainer\.lora\.rank"):
        flags_of(configure(trainer={"lora": {"rank": 1024}}))


def test_other_flags_pass_through_word_for_word(configure):
    words = ["--max-num-seqs", "512", "--watermark", "0.1", "-O3", "--compilation-config", '{"a": "b c"}', "--x", "-1"]
    words += ["--kv-cache-dtype=bfloat16", "--load-format", "safetensors", "--kv-cache-dtype-skip-layers", "0"]
    words += ["--hf-overrides", '{"max_position_embeddings": 9000}', "--speculative-config", '{"method": "ngram"}']
    assert build_command(configure({"args": words}), FOR_CPUS).words[-len(words) - 1 : -1] == words


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--logprobs-mode", "raw_logprobs"], "include the temperature"),
        (["--logprobs_mode=raw_logprobs"], "include the temperature"),
        (["--logprobs-m", "raw_logprobs"], "include the temperature"),
        (["--override-generation-config.top_k", "5"], "changes sampling"),
        (["--tool-strict-level", "function"], "changes sampling"),
        (["-sc", '{"rejection_sample_method": "synthetic"}'], "changes sampling"),
        (["--speculative_config.rejection_sample_method=fly"], "changes sampling"),
        (["--kv-cache-dtype", "fp8"], "another model"),
        (["--kv_cache_dtype=nvfp4"], "another model"),
        (["--attention-config.use_non_causal", "true"], "another model"),
        (["--load-format", "dummy"], "read the weights"),
        (["--load-f=dummy"], "read the weights"),
        (["-tp", "2"], "Set inference.vllm.tensor_parallel_size"),
        (["--api-key", "k"], "Set inference.api_key_env"),
        (["--config", "flags.yaml"], "list them here"),
        (["--max-num-seqs 5"], "several words"),
        (["enforce-eager"], "start.* flag"),
    ],
)
def test_a_harmful_flag_is_refused_however_it_is_spelt(configure, words, message):
    with pytest.raises(ConfigError, match=message):
        build_command(configure({"args": words}), FOR_CPUS)


def test_the_tool_parser_follows_the_template_in_use(configure, model_folder, tmp_path):
    def parser(**settings):
        return flags_of(configure(**settings))["--tool-call-parser"]

    assert parser() == "hermes"
    (model_folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "[TOOL_CALLS]"}))
    assert parser() == "mistral"
    (model_folder / "chat_template.jinja").write_text("<tool_call><function=name>")
    assert parser() == "qwen3_coder"
    (tmp_path / "own.jinja").write_text("Environment: ipython")
    assert parser(model={"chat_template": str(tmp_path / "own.jinja")}) == "llama3_json"
    assert parser(vllm={"tool_call_parser": "pythonic"}) == "pythonic"
