import re
import shlex
import sys
import tomllib

import pytest

from inference.choice import choose_backend
from inflight_common import extras
from inflight_common.errors import ConfigError
from inflight_common.host.cuda_driver import check_driver
from inflight_common.host.gpus import visible_gpus
from testkit import ROOT
from testkit.messages import naming

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("variable", "visible"),
    [(None, ["0", "1", "2"]), ("2, 0", ["2", "0"]), ("", []), ("-1", []), ("1,7,0", ["1"]), ("GPU-ab", ["GPU-ab"])],
)
def test_visible_gpus_follow_the_variable(gpus, monkeypatch, variable, visible):
    gpus(3)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert visible_gpus() == visible


@pytest.mark.parametrize(
    ("backend", "gpu_count", "version", "title", "reason"),
    [
        ("auto", 2, "0.35.0", "vLLM 0.35.0", "2 GPUs are visible"),
        ("auto", 0, "0.35.0", "the embedded server", "no GPU"),
        ("embedded", 2, "0.35.0", "the embedded server", "inference.backend"),
        ("vllm", 0, "0.35.0+cpu", "vLLM 0.35.0+cpu", "inference.backend"),
        ("vllm", 1, "0.1.dev5+g1a2b", "vLLM 0.1.dev5+g1a2b", "inference.backend"),
    ],
)
def test_the_choice_and_its_reason(gpus, other_environment, configure, backend, gpu_count, version, title, reason):
    gpus(gpu_count)
    vllm = {} if backend == "embedded" else {"python": other_environment(version)}
    choice = choose_backend(configure(vllm, backend=backend))
    assert choice.title == title
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("version", "message"), [(None, "has no vLLM"), ("0.10.2", "Upgrade it to 0.32"), ("0.35.0", "built for GPUs")]
)
def test_a_vllm_that_cannot_serve_is_refused(gpus, other_environment, configure, version, message):
    gpus(0)
    with pytest.raises(ConfigError, match=message):
        choose_backend(configure({"python": other_environment(version)}, backend="vllm"))


@pytest.mark.parametrize("version", [None, "0.35.0+cpu"])
def test_on_a_gpu_the_embedded_server_has_to_be_asked_for(gpus, other_environment, configure, monkeypatch, version):
    gpus(1)
    monkeypatch.setattr(sys, "executable", f"{other_environment(version)}/bin/python")
    with pytest.raises(ConfigError, match=r'driver 580.*backend = "embedded"'):
        choose_backend(configure())


@pytest.mark.parametrize("tool", ["pip install", "uv pip install"])
def test_without_the_clones_settings_vllm_is_installed_apart_from_verifiers(monkeypatch, tool):
    monkeypatch.setattr(extras, "install_command", lambda extra: f"{tool} '.[{extra}]'")
    create, install = map(shlex.split, re.search("`(.*)`", extras.vllm_advice())[1].split(" && "))
    [wanted] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    assert install[-1] == wanted.partition(";")[0]
    assert any(word.startswith(create[-1]) for word in install)


def test_a_gpu_that_torch_cannot_use_names_the_driver(gpus, monkeypatch):
    gpus(1)
    with pytest.raises(ConfigError, match="driver 580"):
        check_driver("13.0", is_available=False)
    check_driver("13.0", is_available=True)
    check_driver(None, is_available=False)  # a build for CPUs
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check_driver("13.0", is_available=False)


def test_a_missing_environment_is_named(configure, tmp_path):
    with pytest.raises(ConfigError, match=r"inference\.vllm\.python: can't run .*nowhere"):
        choose_backend(configure({"python": str(tmp_path / "nowhere")}, backend="vllm"))


def test_keys_that_the_embedded_server_would_ignore_are_refused(configure):
    assert choose_backend(configure(backend="embedded")).warnings == []
    with pytest.raises(ConfigError, match=naming("vllm.reasoning_parser", "inference.vllm.args", "no effect")):
        choose_backend(configure({"reasoning_parser": "qwen3", "args": ["-O3"]}, backend="embedded"))


@pytest.mark.parametrize(("version", "warned"), [("0.32.0+cpu", True), ("0.35.0+cpu", False)])
def test_lora_on_an_old_release_gets_a_warning(other_environment, configure, version, warned):
    config = configure({"python": other_environment(version)}, trainer={"lora": {"rank": 4}}, backend="vllm")
    assert bool(choose_backend(config).warnings) == warned
