import pytest

from contracts.config import Config, load_config
from inflight_common.errors import ConfigError
from testkit.messages import naming

pytestmark = pytest.mark.quick

BASE = 'output_dir = "run"\n[model]\nname = "m"\n[orchestrator]\nbatch_size = 16\n[[orchestrator.env]]\nid = "a"\n'


@pytest.fixture
def load(tmp_path):
    def write_and_load(text=BASE, *overrides):
        (tmp_path / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.toml", overrides)

    return write_and_load


def test_overrides_reach_any_key(load):
    config = load(
        BASE,
        *("--orchestrator.batch-size", "64", "--trainer.lr=1e-5", "--output_dir", "2024"),
        *("--orchestrator.env.0.args.level", "3", "--orchestrator.sampling.temperature", ".6"),
        *("--orchestrator.eval.hold_version", "False", "--keep.weights", "all"),
    )
    orchestrator = config.orchestrator
    assert (orchestrator.batch_size, config.trainer.lr, str(config.output_dir)) == (64, 1e-5, "2024")
    assert (orchestrator.env[0].args, orchestrator.sampling.temperature) == ({"level": 3}, 0.6)
    assert (orchestrator.eval.hold_version, config.keep.weights) == (False, "all")
    assert Config.model_validate(config.as_written()) == config


def test_an_environment_overrides_only_the_sampling_keys_it_gives(load):
    config = load(BASE + "sampling = { temperature = 0.6 }", "--orchestrator.sampling.max_tokens", "7").orchestrator
    sampling = config.sampling_of(config.env[0])
    assert (sampling.temperature, sampling.max_tokens) == (0.6, 7)


@pytest.mark.parametrize(
    ("added", "overrides", "message"),
    [
        ('[[orchestrator.env]]\nid = "b"\nwieght = 2', [], r"c.toml:10: .*env.1.wieght .* Did you mean weight\?"),
        ("[inference]\nlr = 1", [], naming("trainer.lr?", "[trainer]")),
        ("", ["--max_step", "3"], naming("command line", "max_steps?")),
        (
            "",
            ["--orchestrator.batch_size", "20"],
            naming("rollouts_per_example", 8, "batch_size", 16, 24),
        ),
        ("", ["--seed", "true"], naming("seed", "integer", "True")),
        ("", ["--trainer.lr", "nan"], "finite"),
        ("", ["--orchestrator.env.3.weight", "2"], "in a list of 1"),
        ("", ["--orchestrator.sampling.top_p", "0.8"], "would bias the gradient"),
        ("sampling = { temperature = 0 }", [], "Greedy decoding belongs in"),
        ('[[orchestrator.env]]\nid = "a"', [], "`name`"),
        ('[[orchestrator.eval.env]]\nid = "b"\nweight = 2', [], "only evaluated"),
        ("score = false", [], "nothing to learn from"),
        ('teacher = { url = "localhost:8000" }', [], "http://host:port/v1"),
        ("name = unquoted", [], naming("c.toml:8", "TOML", "quotes")),
        ("", ["--trainer.algorithm.advantage", "gdpo", "--orchestrator.min_chunk_groups", "1"], "can't stream"),
    ],
)
def test_a_mistake_is_named_with_its_fix(load, added, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(BASE + added, *overrides)
