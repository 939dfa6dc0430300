"""Trees against each call on its own, on architectures that differ."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, LlamaConfig

from inflight_common.errors import ConfigError
from tests.trainer.support import TEXT, default_gradient, learner_gradients, make_config, random_groups, relative_error
from trainer.layout.paths import TokenPath
from trainer.layout.tree import Tree
from trainer.model import head, resources
from trainer.model.load import load_policy
from trainer.world import World

TREES = ["llama", "qwen3", "gemma3_text", "gemma2", "gpt2", "qwen3_moe", "granite", "phi", "gpt_oss", "gemma4_text"]
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "granitemoehybrid"]


@pytest.mark.parametrize("name", TREES + HYBRIDS)
def test_tree_and_plain_layouts_give_the_models_own_gradient(family, name):
    model = AutoModelForCausalLM.from_pretrained(family(name), attn_implementation="eager")
    groups = random_groups(model, 0, count=2) + random_groups(model, 1, count=3, scale=30)
    expected = default_gradient(model, groups)
    for settings in ({"layout": "tree"}, {"layout": "tree", "micro_batch_tokens": 70}, {"layout": "plain"}):
        (found,), metrics = learner_gradients(make_config(family(name), trainer=settings), [groups])
        assert relative_error(found, expected) < 1e-4, settings
        assert metrics.sums["tokens"] > 300


@pytest.mark.parametrize("name", ["lfm2", "jamba", "bloom"])
def test_a_model_that_trees_would_falsify_falls_back_and_says_so(family, name, warnings_logged):
    model = AutoModelForCausalLM.from_pretrained(family(name))
    groups = random_groups(model, 0, count=1)
    (found,), _ = learner_gradients(make_config(family(name)), [groups])
    assert relative_error(found, default_gradient(model, groups)) < 1e-4
    assert "one sequence" in warnings_logged[0]
    with pytest.raises(ConfigError, match="prefix trees don't work"):
        load_policy(make_config(family(name), trainer={"layout": "tree"}), World(), TEXT)


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid", "gemma4_text"])
def test_states_that_pass_between_tokens_or_layers_survive_recomputation(family, name):
    model = AutoModelForCausalLM.from_pretrained(family(name), attn_implementation="eager")
    groups, settings = random_groups(model, 0), {"layout": "tree", "activation_checkpointing": True}
    (found,), _ = learner_gradients(make_config(family(name), trainer=settings), [groups])
    assert relative_error(found, default_gradient(model, groups)) < 1e-4


def test_no_kernel_comes_from_the_hub(tiny_model, monkeypatch):
    def kernelize(*_, **__):
        raise ConnectionError("the Hub is out of reach")

    monkeypatch.setattr("transformers.modeling_utils.kernelize", kernelize)
    load_policy(make_config(tiny_model), World(), TEXT)
    monkeypatch.delenv("USE_HUB_KERNELS")
    with pytest.raises(ConfigError, match="out of reach"):
        load_policy(make_config(tiny_model), World(), TEXT)


def test_the_trainer_stretches_positions_as_the_server_is_told_to(family):
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}
    inference = {"vllm": {"args": ["--hf-overrides", json.dumps({"rope_parameters": rope})]}}
    model = AutoModelForCausalLM.from_pretrained(family("llama"), rope_parameters=rope)
    groups = random_groups(model, 0, count=1)
    expected = default_gradient(model, groups)
    (found,), _ = learner_gradients(make_config(family("llama"), inference=inference), [groups])
    (unstretched,), _ = learner_gradients(make_config(family("llama")), [groups])
    assert relative_error(found, expected) < 1e-4 < 0.1 < relative_error(unstretched, expected)


def test_the_heads_gradient_in_bfloat16_errs_no_more_for_many_chunks():
    torch.manual_seed(0)
    ids = torch.randint(256, (2049,))
    tree, hidden, direction = (
        Tree([TokenPath.of_text(ids.tolist())]),
        torch.randn(2048, 32).bfloat16(),
        torch.randn(2048),
    )
    layer = torch.nn.Linear(32, 256, dtype=torch.bfloat16)
    model = SimpleNamespace(get_output_embeddings=lambda: layer, config=LlamaConfig())
    exact = [each.detach().double().requires_grad_() for each in layer.parameters()]
    total = linear(hidden.double(), *exact).log_softmax(-1)[range(2048), ids[1:]] @ direction.double()
    found = torch.autograd.grad(head.score(hidden, model, tree, 16 * 256)[0] @ direction, list(layer.parameters()))
    for gradient, expected in zip(found, torch.autograd.grad(total, exact), strict=True):
        assert (gradient - expected).norm() < 0.0035 * expected.norm()  # three roundings; 128 would give 1.3%


def test_logits_that_we_cannot_repeat_are_refused(family, monkeypatch):
    monkeypatch.setattr(head._LogitTransform, "of", lambda config: head._LogitTransform(1, None))
    with pytest.raises(ConfigError, match="can't repeat in chunks"):
        load_policy(make_config(family("granite")), World(), TEXT)


def test_chunked_logits_and_recomputed_layers_keep_less_and_change_nothing(tiny_model, plain_model, monkeypatch):
    groups, vocabulary = random_groups(plain_model, 3), plain_model.config.vocab_size

    def run(**settings):
        shapes = []

        def keep(tensor):
            shapes.append(tensor.shape)
            return tensor

        config = make_config(tiny_model, trainer={"algorithm": {"entropy_weight": 0.3}, **settings})
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            (gradient,), _ = learner_gradients(config, [groups])
        rows = max(shape[0] for shape in shapes if len(shape) == 2 and shape[1] == vocabulary)
        return gradient, rows, sum(shape.numel() for shape in shapes if len(shape) > 2)

    expected, all_rows, all_activations = run()
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * vocabulary)
    found, rows, activations = run(activation_checkpointing=True)
    assert relative_error(found, expected) < 1e-5
    assert rows == 7 < all_rows
    assert activations < all_activations / 4


def test_compiled_layers_give_the_same_gradient(tiny_model, plain_model, monkeypatch):
    graphs = []

    def backend(graph, inputs):  # the real one spends a minute in a C++ compiler
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    groups, settings = random_groups(plain_model, 0), {"compile": True, "activation_checkpointing": True}
    counts = []

    def chunks():
        for group in groups:
            yield [group]
            counts.append(len(graphs))

    (found,), _ = learner_gradients(make_config(tiny_model, trainer=settings), chunks())
    assert relative_error(found, default_gradient(plain_model, groups)) < 1e-5
    assert 0 < counts[0] == counts[-1], "another length is not compiled anew"


def test_a_model_too_large_is_refused_before_its_weights_are_read(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "huge")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**settings, "intermediate_size": 2**32}))
    with pytest.raises(ConfigError, match=r"\d+\.\d GiB.*optimizer.*trainer\.lora"):
        load_policy(make_config(folder), World(), TEXT)


def test_a_model_with_a_missing_tensor_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "torn")
    tensors = load_file(tiny_model / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match=r"lack model\.norm\.weight"):
        load_policy(make_config(folder), World(), TEXT)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="can't load"):
        load_policy(make_config(folder), World(), TEXT)


def test_flops_are_those_that_torch_counts(tiny_model):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    policy, tree = load_policy(make_config(tiny_model), World(), TEXT), Tree([TokenPath.of_text(TEXT)])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        policy(tree)
    assert resources.Flops(policy.model).of(tree) == pytest.approx(3 * counter.get_total_flops(), rel=0.03)
