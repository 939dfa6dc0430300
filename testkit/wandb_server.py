"""As much of a Weights & Biases server as its real client needs, on this machine. It can be made to hang."""

import gzip
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = gzip.decompress(body) if self.headers.get("content-encoding") == "gzip" else body
        if not self.server.up.is_set():
            self.server.unanswered += 1
            self.server.up.wait()
            return
        self.server.received.append(body)
        reply = json.dumps(self.answer(body)).encode()
        with suppress(OSError):
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    do_PUT = do_GET = do_POST

    def answer(self, body):
        if self.path.endswith("/file_stream"):
            lines = self.server.history.setdefault(self.path.split("/")[-2], [])
            if chunk := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
            return {}
        if not self.path.endswith("/graphql"):
            return {}
        request = json.loads(body)
        query, name = request["query"], (request.get("variables") or {}).get("name")
        project = {"id": "1", "name": "inflight-rl", "entity": {"id": "1", "name": "team"}}
        if "upsertBucket" in query:
            bucket = {"id": "1", "name": name, "project": project, "historyLineCount": 0}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {**project, "bucket": self.resumed(name)}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        viewer = {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
        return {"data": {"viewer": viewer, "serverInfo": {"features": []}}}

    def resumed(self, name):
        if (lines := self.server.history.get(name)) is None:
            return None
        counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}"}
        return {"id": "1", "name": name, "tags": [], "wandbConfig": '{"t": 1}', **counts, **tails}

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.history, server.received, server.unanswered, server.up = {}, [], 0, threading.Event()
        server.up.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.up.set()
            server.shutdown()
