"""The real orchestrator, while a server or the disk lags behind."""

import asyncio
import gc
import json
import signal
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import httpx
import uvicorn
from starlette.responses import Response
from starlette.routing import request_response

from contracts.config import load_config
from contracts.store.batches import Batches
from inflight_common.host.network import free_port
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.run import orchestrate
from orchestrator.worker.envs.agents.http import _handle
from testkit.runs import Part, trained_groups
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer


@contextmanager
def tapped_server(before):
    """A sleeping server behind a relay, which awaits `before(request)` and cancels that if the client hangs up."""

    async def relay(request, body):
        await before(SimpleNamespace(path=request.url.path, body=body))
        reply = await client.request(request.method, request.url.path, content=body)
        return Response(reply.content, reply.status_code)

    with sleeping_servers() as [behind]:
        client = httpx.AsyncClient(base_url=behind.url.removesuffix("/v1"), trust_env=False, timeout=60)
        options = {"port": free_port(), "lifespan": "off", "log_config": None, "timeout_graceful_shutdown": 1}
        app = request_response(partial(_handle, relay))
        server = uvicorn.Server(uvicorn.Config(app, timeout_keep_alive=600, **options))
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{options['port']}/v1", state=behind.state)
        finally:
            server.should_exit = True
            thread.join()


def test_the_trainer_runs_ahead_of_a_slow_load_whose_weights_are_kept_meanwhile(config_for):
    loading, may_load = threading.Event(), threading.Event()

    async def hold_loads(request):
        if request.path == "/collective_rpc":
            loading.set()
            await Wait("the test", 240, "").until(may_load.is_set)

    with tapped_server(hold_loads) as server:
        config = config_for([server], max_steps=6, orchestrator={"max_staleness": 3}, keep={"weights": 1})
        with Part("orchestrator", config) as orchestrator:
            with sleeping_trainer(config, last_step=0) as folder:
                orchestrator.until(lambda: folder.batches.is_sealed(4))
            with sleeping_trainer(config, last_step=1):
                orchestrator.until(loading.is_set)
            with sleeping_trainer(config):
                orchestrator.process.send_signal(signal.SIGSTOP)
                orchestrator.until(lambda: folder.weights.newest() == 4)
                assert folder.weights.versions() == [1, 2, 3, 4]
                orchestrator.process.send_signal(signal.SIGCONT)
                orchestrator.until(lambda: folder.weights.versions() == [1, 4])
                may_load.set()
                orchestrator.finish()
        assert server.state()["loaded"][:2] == [str(folder.weights.folder(version)) for version in (1, 4)]


def test_the_calls_of_an_evicted_group_stop_on_the_server_and_the_run_goes_on(config_for, tmp_path):
    stopped = []

    async def never_answer_the_slow(request):
        if b'"999"' in request.body:
            try:
                await asyncio.Event().wait()
            finally:
                stopped.append(request)

    (durations := tmp_path / "durations.json").write_text(json.dumps([[0, 999], *[[0, 0]] * 7]))
    env = {"id": "testkit.envs.timed", "args": {"path": str(durations)}}
    sizes = {"batch_size": 4, "rollouts_per_example": 2, "max_inflight_rollouts": 16}
    with tapped_server(never_answer_the_slow) as server:
        config = config_for([server], max_steps=9, orchestrator={**sizes, "policy": "oversample", "env": [env]})
        with Part("orchestrator", config) as orchestrator:
            with sleeping_trainer(config, last_step=8) as folder:
                orchestrator.until(lambda: stopped and folder.weights.newest() == 8)  # not by its exit
            with sleeping_trainer(config):
                orchestrator.finish()
    assert sum(row["evictions"] for row in folder.metrics.merged()) >= 1
    steps = trained_groups(folder)
    assert [[len(group.rollouts) for group in steps[step]] for step in range(1, 10)] == [[2, 2]] * 9
    assert all(group.example_id for groups in steps.values() for group in groups)


def test_rollouts_go_on_while_a_batch_is_being_written(config_for, monkeypatch):
    write_chunk, calls_meanwhile = Batches.write_chunk, []

    def slow_write(batches, step, *arguments):
        if step == 1:  # with four slots, only a loop that still turns can start the next two steps' rollouts
            Wait("more calls", 60, "").block_until(lambda: server.state()["calls"] >= 3 * 16)
            calls_meanwhile.append(server.state()["calls"])
        write_chunk(batches, step, *arguments)

    monkeypatch.setattr(Batches, "write_chunk", slow_write)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    with sleeping_servers() as [server]:
        config = config_for([server], orchestrator={"max_staleness": 2, "max_inflight_rollouts": 4})
        with sleeping_trainer(config) as folder:
            anyio.run(orchestrate, load_config(config), folder)
    assert (calls_meanwhile[0], folder.batches.steps()) == (48, [1, 2, 3])
