"""Real runs with patches: one whose server and workers all join over TLS, and one on two ranks."""

import shutil
import subprocess

from transformers import AutoModelForCausalLM

from contracts.config import load_config
from contracts.store import replica
from contracts.store.folder import RunFolder
from inflight_common.host.network import free_port
from testkit.families import build_family
from testkit.joining import Member
from testkit.runs import Part, rl, write_config
from trainer.export import export

PATCHED = {
    "weights": {"transfer": "patches", "whole_interval": 4},
    "inference": {"dtype": "bfloat16", "weight_check_share": 1},
    "keep": {"weights": "all"},
}
HASHED = {"id": "testkit.envs.pictures", "args": {"images": False}}  # gives any model a gradient


def tensor_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def test_a_run_trains_on_what_joins_over_tls(tiny_model, tmp_path):
    certificate, key_file, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=run -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key_file, "-out", certificate], check=True, capture_output=True)
    tls = {"certificate_file": str(certificate), "key_file": str(key_file)}
    orchestrator = {"listen": f"127.0.0.1:{port}", "tls": tls, "env": [HASHED | {"joined_only": True}]}
    changes = PATCHED | {"inference": PATCHED["inference"] | {"joined_only": True}}
    config = write_config(tmp_path, tiny_model, max_steps=6, orchestrator=orchestrator, trainer={"lr": 1e-6}, **changes)
    folder, url = RunFolder.claim(load_config(config)), f"https://127.0.0.1:{port}"
    key = folder.key(load_config(config))
    with (
        Member("inference", url, key, tmp_path / "server", "--certificate", certificate) as server,
        Member("worker", url, key, tmp_path / "worker", "--certificate", certificate) as worker,
        Member("worker", url, key, tmp_path / "wary") as wary,
        Part("rl", config) as training,
    ):
        assert "is not trusted" in wary.finish(2)
        training.finish()
        for member in (server, worker):
            member.finish()
            assert not any(member.temporary.iterdir())
    assert [folder.weights.manifest(step).whole for step in range(1, 7)] == [True, False, False, False, True, True]
    assert max(row["probe_gap"] for row in folder.metrics.merged() if row["probe_gap"] is not None) < 0.05
    assert any("serving on cpu" in log.read_text() for log in folder.logs.glob("joined-*"))


def test_two_ranks_patches_give_the_files_that_they_would_have_written_whole(tmp_path):
    base = build_family("qwen3_moe", tmp_path / "model")  # whose files have another layout than the live model
    settings = {"max_steps": 7, "orchestrator": {"env": [HASHED]}, "trainer": {"lr": 1e-5, "ranks": 2}}
    config = write_config(tmp_path, base, **settings, **PATCHED)
    rl("train", config)
    run, replay = RunFolder(tmp_path / "run"), RunFolder(tmp_path / "replay")
    shutil.copytree(run.batches.path, replay.batches.path)
    whole = ["--output_dir", replay.path, "--weights.transfer", "whole", "--weights.whole_interval", 100]
    with Part("trainer", config, *whole) as trainer:
        trainer.finish()
    expected = {step: tensor_files(replay.weights.folder(step)) for step in range(1, 8)}
    assert len({tuple(sorted(each.items())) for each in expected.values()}) == 7
    assert [step for step in expected if not tensor_files(run.weights.folder(step))] == [2, 3, 4, 6]
    for step, files in expected.items():
        assert len(files) == 2
        assert tensor_files(replica.rebuild(run.weights, step, tmp_path / "replica")) == files
    export(run.path, tmp_path / "out", step=4)
    assert tensor_files(tmp_path / "out") == expected[4]
    for folder in (tmp_path / "out", run.weights.folder(7)):
        assert not any(AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values())
