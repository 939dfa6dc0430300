"""Train with each part started by hand on a host of its own: `sudo .venv/bin/python scripts/clusters/by_hand.py`."""

import argparse
from pathlib import Path

from contracts.config import load_config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait
from scripts.clusters.hosts import make_hosts, run_isolated
from scripts.clusters.trial import STEPS, check_result, prepare, require

ROLES = {"conductor": "orchestrator", "trainer2": "trainer", "trainer1": "trainer", "server": "inference"}
_DEADLINE_S = 900


def main(scratch: Path) -> None:
    hosts = make_hosts(list(ROLES), scratch)
    config_file = prepare(
        scratch,
        inference={"host": "0.0.0.0", "port": 8000, "urls": ["http://server:8000/v1"]},
        trainer={"rendezvous": "trainer1:29500"},
    )
    folder = RunFolder(load_config(config_file).output_dir)
    started = {
        host.name: host.start(python_command(ROLES[host.name], str(config_file)), scratch / f"{host.name}.log")
        for host in hosts
    }
    server = started.pop("server")
    seen: set[tuple[str, str]] = set()

    def ended() -> bool:
        seen.update((process.host, process.role) for process in folder.processes.alive())
        for name, process in {**started, "server": server}.items():
            if process.poll():
                raise RunError(f"{name} failed:\n{(scratch / f'{name}.log').read_text()}")
        return all(process.returncode == 0 for process in started.values())

    Wait("the run to finish", _DEADLINE_S, "").block_until(ended, poll_s=0.5)
    server.terminate()
    server.wait(60)
    print((scratch / "conductor.log").read_text())
    require(seen >= set(ROLES.items()), "each part ran on its own host")
    check_result(config_file)
    # With each rank holding half the model, a step's gradients alone are half its size.
    least = STEPS * (scratch / "model" / "model.safetensors").stat().st_size // 2
    for host in hosts:
        if ROLES[host.name] == "trainer":
            sent = host.bytes_sent()
            require(sent >= least, f"{host.name} sent its gradients over the network: {sent / 1e6:.1f} MB in all")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    run_isolated(main, {})
