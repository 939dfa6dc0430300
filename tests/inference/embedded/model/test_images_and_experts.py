import random

import numpy as np
import pytest
import torch

from inference.embedded.engine.sequence import SamplingParams, Sequence
from inference.embedded.model.weights import load_model, reload_weights
from inflight_common.errors import ConfigError
from inflight_common.images import image_bytes
from inflight_models.processing import ImageProcessor
from testkit.envs.pictures import noise
from testkit.seeing_families import build_seeing, plain_logits
from testkit.tiny_model import build_tokenizer
from tests.inference.embedded.harness import drain, random_model, start_engine, tokens

TOKENIZER = build_tokenizer().backend_tokenizer


def seeing_engine(name, folder, **sizes):
    model = load_model(str(build_seeing(name, folder)), torch.float32)
    engine, processor = start_engine(model, **sizes), ImageProcessor(str(folder), model.config, {})
    engine.runner.accept_images(processor)
    return model, engine, processor


def show(engine, processor, seeds, seed=0):
    """The ids depend only on how many images there are."""
    pictures = [processor.picture(image_bytes(noise(each))) for each in seeds]
    prompt = [token for each in pictures for token in [5, 6, *processor.inputs(each)["input_ids"][0].tolist(), 7]]
    sight = processor.sight(prompt, pictures)
    sequence = Sequence(prompt, SamplingParams(max_tokens=4), TOKENIZER, lambda: None, seed, sight=sight)
    engine.submit([sequence])
    return sequence


def error(model, sequence):
    """Up to a sampled placeholder, which transformers would take for part of an image."""
    sampled = [*(token.id for token in sequence.sampled), model.config.image_token_id]
    sampled = sampled[: sampled.index(model.config.image_token_id) + 1][:4]
    images = [picture.content for picture, _ in sequence.sight.placed]
    table = plain_logits(model, sequence.prompt, sampled, images).log_softmax(-1)
    return max(abs(row[token.id] - token.logprob) for row, token in zip(table, sequence.sampled, strict=False))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "mistral3"])
def test_images_are_exact_while_steps_cut_them_and_slots_are_evicted(name, tmp_path):
    rng, sequences = random.Random(0), []
    model, engine, processor = seeing_engine(name, tmp_path, cache_tokens=70, step_tokens=7)
    for seed in range(12):
        sequences.append(show(engine, processor, rng.choices(range(2), k=rng.randint(1, 2)), seed))
        for _ in range(rng.randrange(5)):
            engine.turn()
    drain(engine)
    assert max(error(model, sequence) for sequence in sequences) < 1e-4


def test_a_group_reads_its_image_once_and_new_weights_read_it_again(tmp_path):
    model, engine, processor = seeing_engine("idefics3", tmp_path / "old", step_tokens=50)
    encodings = []
    engine.runner.model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1))
    group = [show(engine, processor, [0], seed) for seed in range(4)]
    drain(engine)
    assert (len(encodings), engine.computed_tokens <= len(group[0].prompt) + 4 * 4) == (1, True)

    cut_off = show(engine, processor, [1])
    engine.turn()
    model.model.connector.modality_projection.proj.weight.mul_(2)
    model.save_pretrained(tmp_path / "new")
    reload_weights(engine.runner.model, str(tmp_path / "new"))
    engine.weights_changed()
    drain(engine)
    assert error(model, cut_off) < 1e-4


def test_a_family_whose_images_we_would_get_wrong_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("inference.embedded.model.runner.sees_ahead", lambda *_, **__: False)
    with pytest.raises(ValueError, match="can't repeat"):
        seeing_engine("gemma3", tmp_path)


def test_each_token_reports_the_experts_of_a_plain_pass_though_it_came_from_the_cache():
    model = random_model(
        "qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16, mlp_only_layers=[0]
    )
    engine, rng, sequences = start_engine(model, cache_tokens=60, step_tokens=9), random.Random(0), []
    engine.runner.record_experts()
    shared, settings = tokens(rng, 12), SamplingParams(max_tokens=5)
    for seed in range(10):
        prompt = shared + tokens(rng, seed % 4)
        sequences.append(Sequence(prompt, settings, TOKENIZER, lambda: None, seed, expert_cache=engine.runner.experts))
        engine.submit(sequences[-1:])
        engine.turn()
    drain(engine)
    for sequence in sequences:
        (scores,) = model(torch.tensor([sequence.ids[:-1]]), output_router_logits=True).router_logits
        chosen = scores.topk(2).indices.numpy()
        assert sequence.experts.tolist() == np.stack([0 * chosen, chosen], 1).tolist()


def test_a_dense_model_has_no_experts_to_record():
    with pytest.raises(ConfigError, match="no mixture of experts"):
        start_engine(random_model()).runner.record_experts()
