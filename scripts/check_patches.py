"""Patches of SmolLM2 in bfloat16, on real vLLM: `uv run scripts/check_patches.py`.

It trains the quickstart at a rate of 1e-6, and has a second trainer replay its batches and publish them whole. It fails
unless the patches give those very files, vLLM answers alike from both, and the median patch is 30 times smaller.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import anyio

from contracts.config import Config, load_config
from contracts.store import checksums, replica
from contracts.store.folder import RunFolder
from inflight_common.host.network import free_port
from inflight_common.http import Connections
from inflight_common.runtime.process import run_main
from orchestrator.scheduling.servers.vllm import VllmClient
from scripts.clusters.trial import require
from testkit import ROOT
from testkit.runs import Part
from testkit.servers import vllm_settings

STEPS = 20
_LEAST_RATIO = 30
_SETTINGS = {
    "max_steps": STEPS,
    "orchestrator.eval": None,
    "orchestrator.batch_size": 16,
    "inference.dtype": "bfloat16",
    "trainer.lr": 1e-6,
    "trainer.schedule": "constant",
    "trainer.warmup_steps": 0,
    "weights.transfer": "patches",
    "checkpoint.interval": STEPS,
    "keep.weights": "all",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run, replay, config_file = RunFolder(scratch / "run"), RunFolder(scratch / "replay"), scratch / "config.json"
        own = {"output_dir": str(run.path), "inference.port": free_port()}
        config = load_config([ROOT / "configs" / "quickstart.toml", _SETTINGS | vllm_settings() | own])
        config_file.write_text(config.as_json())
        with Part("inference", config_file, "--cluster.server_linger_s", "None") as server:
            with Part("trainer", config_file) as trainer, Part("orchestrator", config_file) as orchestrator:
                orchestrator.finish(deadline_s=3600)
                trainer.finish()
            shutil.copytree(run.batches.path, replay.batches.path)
            with Part("trainer", config_file, "--output_dir", replay.path, "--weights.transfer", "whole") as trainer:
                trainer.finish(deadline_s=3600)
            _compare_files(run, replay, scratch / "replica")
            anyio.run(_compare_answers, config, run, replay)
            server.process.terminate()
            server.process.wait()
        _report_sizes(run, replay)


def _compare_files(run: RunFolder, replay: RunFolder, place: Path) -> None:
    def same(version: int) -> bool:
        folder, whole = (
            replica.rebuild(run.weights, version, place),
            replay.weights.tensor_files(replay.weights.manifest(version)),
        )
        return {name: checksums.of_file(folder / name) for name in whole} == whole

    require(all(map(same, range(1, STEPS + 1))), f"the patched folder is the whole one at each of {STEPS} versions")


async def _compare_answers(config: Config, run: RunFolder, replay: RunFolder) -> None:
    async with Connections() as client:
        server, found = VllmClient(client, config.inference.own_url, run.key(config), config.inference), []
        for version in (2, STEPS // 2, STEPS - 1):
            patched = await server.rebuild(str(run.weights.folder(version)))
            for kind, path in (("patched", patched), ("whole", str(replay.weights.folder(version)))):
                await server.load(f"{kind}-{version}", path)
                answer = await server.score(config.model.name, run.weights.manifest(version).probe.ids)
                found.append((answer, await server.checksums(adapter=False)))
    require(found[::2] == found[1::2], "vLLM has the same live weights and log-probabilities from both, at 3 versions")
    require(len({tuple(answer) for answer, _ in found}) == 3, "those versions answer differently")


def _report_sizes(run: RunFolder, replay: RunFolder) -> None:
    def sizes(folder: RunFolder, suffix: str = "") -> list[int]:
        listings = map(folder.weights.listing, folder.weights.versions())
        return [sum(each.bytes for name, each in listing.items() if name.endswith(suffix)) for listing in listings]

    model, patches = sizes(replay, ".safetensors")[0], sizes(run, ".patch")[1:]
    print("patches in MB:", *(f"{size / 1e6:.1f}" for size in patches), f"({sum(patches) / 1e6:.0f} in all)")
    print(f"written: {sum(sizes(run)) / 1e6:.0f} MB with the whole copies, against {sum(sizes(replay)) / 1e6:.0f} MB")
    print("steps with a gradient:", sum(row["grad_norm"] > 0 for row in run.metrics.merged()))
    ratio = model / statistics.median(patches)
    require(
        ratio >= _LEAST_RATIO, f"the median patch is {ratio:.0f} times smaller than the model's {model / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    run_main("check_patches", main)
