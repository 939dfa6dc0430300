"""The orchestrator while the trainer learns from demonstrations: it shows the steps, and applies `[keep]`."""

import anyio

from contracts.config import Config
from contracts.store import rewinding
from contracts.store.folder import RunFolder
from inflight_common.runtime.process import supervision
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.disk_space import check_disk_space
from orchestrator.scheduling.pruning import expired_weights, prune, trim_logs
from orchestrator.scheduling.reporting.metrics_reader import MetricsReader
from orchestrator.scheduling.reporting.progress import ProgressPrinter

_POLL_S = 0.1


async def follow_supervised_steps(config: Config, folder: RunFolder) -> None:
    """Returns once the last one's weights are published."""
    last, printer = config.sft_steps, ProgressPrinter(folder, config)
    if folder.trained_step() > last:
        return
    reader, pruned_for = MetricsReader(folder, after_step=folder.trained_step()), -1

    def catch_up() -> int:
        nonlocal pruned_for
        rewinding.stop_if_rewound(folder)
        published = folder.weights.newest()
        for rows, _ in reader.read():
            printer.show_rows(rows)
        if published != pruned_for:
            prune(folder, config.keep, expired_weights(folder, config.keep, lambda version: version >= last), ())
            trim_logs(folder.logs, config.keep)
            pruned_for = published
        return published

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: anyio.to_thread.run_sync(check_disk_space, config, folder, abandon_on_cancel=True))
        advice = f"Is `trainer` running? Its log is in {folder.logs}. For slower steps, raise stall_timeout_s."
        wait = Wait("the trainer's supervised steps", config.stall_timeout_s, advice, folder.processes.trainer_step)
        while await anyio.to_thread.run_sync(catch_up) < last:
            wait.check()
            await anyio.sleep(_POLL_S)
        vitals.end_wait(wait.what)
        tasks.cancel_scope.cancel()
    if not (config.orchestrator.env or supervision()[0]):  # a supervisor shows it, once every part has ended
        printer.show_summary(last)
