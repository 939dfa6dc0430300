import pytest

from contracts.config import load_config
from inflight_common.errors import ConfigError
from inflight_rl.launch.local import local_parts
from testkit.messages import naming

pytestmark = pytest.mark.quick

TENSOR = "--inference.vllm.tensor_parallel_size"
COPIES = "--inference.vllm.data_parallel_size"


@pytest.fixture
def place(tmp_path, monkeypatch):
    """For each role: its GPUs, and the config that it will load."""
    monkeypatch.setattr("inflight_rl.launch.local.gpu_memory_gib", {"0": 80.0, "7": 8.0}.get)
    monkeypatch.setattr("inflight_rl.launch.server_memory.tensor_shapes", lambda _: {"weight": [2**15, 2**16]})
    path = tmp_path / "run.toml"
    path.write_text('output_dir = "run"\nmodel.name = "m"\n')

    def place(gpus, overrides="", embedded=False):
        parts = local_parts(load_config(path, overrides.split()), overrides.split(), list(gpus), embedded)
        return {
            part.role: (part.variables.get("CUDA_VISIBLE_DEVICES"), load_config(path, part.arguments)) for part in parts
        }

    return place


@pytest.mark.parametrize(
    ("gpus", "overrides", "serving", "training"),
    [
        ("0", "", "0", "0"),
        ("01", "", "0", "1"),
        ("752", "", "7,5", "2"),
        ("01234567", "", "0,1,2,3", "4,5,6,7"),
        ("01234567", "--trainer.ranks 2", "0,1,2,3,4,5", "6,7"),
        ("01234567", "--cluster.inference_gpus 2", "0,1", "2,3,4,5,6,7"),
        ("01234567", f"{TENSOR} 2 {COPIES} 3", "0,1,2,3,4,5", "6,7"),
        ("01234567", f"{TENSOR} 4 --trainer.ranks 2", "0,1,2,3", "6,7"),
        ("012345", f"{TENSOR} 4", "0,1,2,3", "4,5"),
        ("01", "--trainer.ranks 2", "0,1", "0,1"),
        ("01", f"{TENSOR} 2", "0,1", "0,1"),
    ],
)
def test_gpus_are_divided(place, gpus, overrides, serving, training):
    placed = place(gpus, overrides)
    assert (placed["inference"][0], placed["trainer"][0]) == (serving, training)
    assert placed["trainer"][1].trainer.ranks == len(training.split(","))
    assert placed["inference"][1] == placed["trainer"][1] == placed["orchestrator"][1]


def test_the_server_leaves_room_only_on_a_shared_gpu_and_a_given_share_stands(place):
    def share(*arguments):
        return place(*arguments)["inference"][1].inference.vllm.gpu_memory_utilization

    assert share("0") < 0.5 < share("01")
    assert share("0", "--inference.vllm.gpu_memory_utilization 0.6") == 0.6


def test_a_shared_gpu_gets_a_cache_of_a_stated_size(place):
    def cache(*arguments):
        return place(*arguments)["inference"][1].inference.kv_cache_gib

    assert cache("0") == 0.35 * 80 - 4 - 5.5  # its share, less the weights and working memory
    assert cache("0", "--inference.vllm.gpu_memory_utilization 0.5") == 40 - 4 - 5.5
    assert cache("1", "--inference.kv_cache_gib 3") == 3
    assert cache("01") is None


def test_the_embedded_server_gets_one_gpu_and_none_of_vllms_keys(place):
    assert [gpus for gpus, _ in place("012", embedded=True).values()] == ["0", "1,2", None]
    assert not place("0", embedded=True)["inference"][1].inference.vllm.model_fields_set
    with pytest.raises(ConfigError, match="uses one GPU"):
        place("012", "--cluster.inference_gpus 2", embedded=True)


def test_without_gpus_nothing_is_divided(place):
    placed = place("", "--trainer.ranks 2")
    assert [gpus for gpus, _ in placed.values()] == [None, None, None]
    assert placed["trainer"][1].trainer.ranks == 2


def test_no_server_starts_beside_running_ones(place):
    assert set(place("01", '--inference.urls ["http://127.0.0.1:1/v1"]')) == {"trainer", "orchestrator"}


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        ("0", "--trainer.ranks 2", naming("trainer.ranks", 2, "1 GPU")),
        ("01", "--cluster.inference_gpus 3", naming("inference_gpus", 3, "2 GPUs")),
        ("01", f"{TENSOR} 4", naming("tensor_parallel_size", 4, 2)),
        ("012", f"{TENSOR} 2 {COPIES} 2", naming("data_parallel_size", 4, 3)),
        ("0123", f"{TENSOR} 2 --cluster.inference_gpus 3", "Make it a multiple"),
        ("0123", f"{COPIES} 2 --cluster.inference_gpus 3", "Remove one of them"),
        ("", "--cluster.inference_gpus 1", "no GPU is visible"),
        ("01", '--cluster.inference_gpus 1 --inference.urls ["http://127.0.0.1:1/v1"]', "none is started"),
        ("7", "", "no room.*KV cache"),
        ("1", "", "Set inference.kv_cache_gib"),
        ("", "--trainer.nodes 2", "only through Slurm"),
    ],
)
def test_a_division_that_cannot_work_is_refused(place, gpus, overrides, message):
    with pytest.raises(ConfigError, match=message):
        place(gpus, overrides)
