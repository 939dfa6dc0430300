"""A server that was started by hand ends some time after its run, so that it doesn't hold its GPUs for nothing."""

import contextlib
import threading
import time

from loguru import logger

from contracts.config.cluster import ClusterConfig
from contracts.store.processes import Processes
from inflight_common.runtime.process import supervision
from inflight_common.runtime.stopping import stop

_POLL_S = 0.5


def end_after_run(config: ClusterConfig, processes: Processes) -> None:
    """Only a finish that comes after now counts: a server for a finished run is there to evaluate or to train on."""
    stop.grace_s = config.stop_timeout_s
    linger_s, earlier = config.server_linger_s, processes.last("orchestrator")
    if linger_s is None or supervision()[0]:
        return

    def watch() -> None:
        idle_s = 0.0
        while idle_s < linger_s:
            time.sleep(_POLL_S)
            with contextlib.suppress(OSError):  # as when calls hold every file that may be open: look again later
                latest = processes.last("orchestrator")
                idle_s = idle_s + _POLL_S if latest and latest != earlier and latest.state == "finished" else 0.0
        logger.info('the run has finished, so the server ends. To keep one, set cluster.server_linger_s = "None".')
        stop.finish()

    threading.Thread(target=watch, name="linger", daemon=True).start()
