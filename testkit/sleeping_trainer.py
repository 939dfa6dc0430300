"""A trainer that only sleeps and then publishes empty weights, for timing and for injecting faults."""

import math
import random
import threading
import time
from contextlib import contextmanager

from contracts.config import load_config
from contracts.store import checksums, files
from contracts.store.folder import RunFolder
from contracts.store.weights import MANIFEST, Manifest


@contextmanager
def sleeping_trainer(
    config_path, train_s=0.0, probe=lambda step: None, last_step=math.inf, poll_s=0.002, weight_bytes=0
):
    folder, stopped = RunFolder.claim(load_config(config_path)), threading.Event()

    def train():
        idle_since = time.monotonic()
        while not stopped.wait(poll_s):
            step = folder.weights.newest() + 1
            if step <= last_step and folder.batches.is_sealed(step):
                began = time.monotonic()
                stopped.wait(train_s)
                times = {"wait_for_batch_s": began - idle_since, "train_s": time.monotonic() - began}
                folder.metrics.append("trainer", step, {"time": time.time(), **times})
                with files.staged_folder(folder.weights.folder(step)) as staged:
                    manifest = Manifest(version=step, lineage=folder.lineage, dtype="float32", probe=probe(step))
                    files.commit_record(staged / MANIFEST, manifest)
                    if weight_bytes:
                        (staged / "model.safetensors").write_bytes(random.randbytes(weight_bytes))
                    checksums.record(staged)
                idle_since = time.monotonic()

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield folder
    finally:
        stopped.set()
        thread.join()
