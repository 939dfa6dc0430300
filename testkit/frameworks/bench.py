"""An environment in a real worker, played against a model that follows a script."""

import json
import queue
import threading
from contextlib import chdir, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import msgspec
from anyio.from_thread import start_blocking_portal

from contracts.config import Config
from contracts.records import Body, Route
from contracts.store.processes import Processes
from inflight_common.errors import leaf_errors
from orchestrator.protocol.messages import Ended, Failed, RunRollout, ScoreAll, ScoredGroup, SetRoutes
from orchestrator.scheduling.workers.pool import WorkerPool
from testkit.frameworks.venvs import HERE

NO_ROOM = object()


def in_turn(*replies):
    """A script that gives each rollout these replies, one after another."""
    return lambda request: replies[sum(message["role"] == "assistant" for message in request["messages"])]


class _Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        reply = self.server.script(request)
        status, body = 400, {"error": {"message": "This model's maximum context length is 256 tokens."}}
        if reply is not NO_ROOM:
            message = {"role": "assistant", **(reply if isinstance(reply, dict) else {"content": reply})}
            ids = list(json.dumps(reply).encode())  # so that a recorded call shows which reply it was
            choice = {"message": message, "token_ids": ids, "logprobs": {"token_logprobs": [-1.0] * len(ids)}}
            choice["finish_reason"] = message.pop("finish_reason", "tool_calls" if "tool_calls" in message else "stop")
            status, body = 200, {"choices": [choice], "prompt_token_ids": [1]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Bench:
    def __init__(self, portal, pool, model, registry):
        self._registry = registry
        self._portal, self._model, self._group_ids = portal, model, count()
        self._worker = pool.least_busy("env", False)
        self._reports = queue.Queue()
        self.loaded = pool.loaded("env", False)
        self._restarted = threading.Event()

    def on_report(self, worker, report):
        if isinstance(report, Ended | Failed | ScoredGroup):
            self._reports.put(report)

    def on_restart(self, worker, cause):
        self._reports.put(cause)
        self._restarted.set()

    @property
    def pid(self):
        return self._registry.alive()[0].pid

    def await_restart(self, after=None):
        """`after` is the future of a `play` that the worker's death ends."""
        assert self._restarted.wait(30)
        if after:
            after.result()
        self._reports.queue.clear()

    def play(self, example, script, size=1):
        """The scored group, or what went wrong with it first. Sets `requests`, and for a scored group `body`."""
        self._model.script, self._model.requests = script, []
        self.requests, group_id = self._model.requests, next(self._group_ids)
        job = {"group_id": group_id, "group_size": size, "example": example, "evaluation": False, "server": None}
        for index in range(size):
            self._portal.call(self._worker.send, RunRollout(index=index, min_version=0, max_version=None, **job))
        self.endings = [self._reports.get(timeout=120) for _ in range(size)]
        if trouble := [report for report in self.endings if not isinstance(report, Ended)]:
            return trouble[0]
        self._portal.call(self._worker.send, ScoreAll(group_id))
        outcome = self._reports.get(timeout=120)
        if not isinstance(outcome, Failed):
            self.body = msgspec.msgpack.decode(outcome.body, type=Body)
        return outcome

    def rollouts(self, example, script, size=1):
        outcome = self.play(example, script, size)
        assert isinstance(outcome, ScoredGroup), outcome
        return outcome.rollouts

    def failure(self, example, script, size=1):
        outcome = self.play(example, script, size)
        assert isinstance(outcome, Failed), outcome
        return outcome.summary


@contextmanager
def bench(logs, cwd=HERE, **env):
    orchestrator = {"env": [{"name": "env", **env}], "max_retries": 0, "rollout_timeout_s": 100}
    config = Config.model_validate({"output_dir": logs, "model": {"name": "scripted"}, "orchestrator": orchestrator})
    registry = Processes(logs / "processes")
    pool = WorkerPool(config, config.orchestrator.env, [], key="", lineage=None, logs=logs, registry=registry)
    try:
        with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as model, start_blocking_portal() as portal:
            threading.Thread(target=model.serve_forever, args=[0.02], daemon=True).start()
            route = Route(url=f"http://127.0.0.1:{model.server_port}/v1", model="scripted", version=0, newest=0)
            try:
                with chdir(cwd), portal.wrap_async_context_manager(pool.running()):
                    pool.report_to(running := Bench(portal, pool, model, registry))
                    portal.call(pool.set_routes, SetRoutes([route], []))
                    yield running
            finally:
                model.shutdown()
    except ExceptionGroup as group:
        raise leaf_errors(group)[0] from None
