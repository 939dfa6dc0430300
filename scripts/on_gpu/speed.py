"""One of the GPU benchmarks. A missed target is reported, and is no failure."""

import json
import sys

from scripts.benchmarks import gpu_server, gpu_trainer

if __name__ == "__main__":
    device, name = sys.argv[1:]
    for figure in gpu_server.measure(device) if name == "server" else gpu_trainer.measure(device, [name]):
        print(json.dumps(figure.row()))
