"""A server that echoes a chat in capitals, counts what it is asked, and fails on demand."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from xinf import RESTfulClient


class FaultyServer(ThreadingHTTPServer):
    """`before(text)` runs for each chat. It may return an error to send, or a finish reason."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {"m": {"model_name": "echo", "model_type": "LLM", "fingerprint": "1"}}
        self.asked = []
        self.before = lambda text: None
        self.released = threading.Event()  # for a `before` to wait on

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    def run(self, source, out, model="m", config=None, **options):
        """A job's summary, with the texts that it sent."""
        self.asked = []
        with RESTfulClient(self.url) as client:
            summary = client.run_batch(source, out, model, config, **options)
        return summary | {"asked": sorted(self.asked)}

    def hold(self, held):
        """Never answer this text, until `released` is set."""
        self.before = lambda text: text == held and self.released.wait() and None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        uid = unquote(self.path.removeprefix("/v1/models/"))
        if uid in self.server.models:
            self._reply(200, {"id": uid, **self.server.models[uid]})
        else:
            self._reply(404, {"error": {"message": f"No {uid}.", "code": "model_not_found"}})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"]
        self.server.asked.append(text)
        if isinstance(fault := self.server.before(text), Exception):
            self._reply(fault.status, fault.to_body())
            return
        message = {"role": "assistant", "content": text.upper()}
        choice = {"message": message, "finish_reason": fault or "stop"}
        usage = {"prompt_tokens": 3, "completion_tokens": 2}
        self._reply(200, {"choices": [choice], "usage": usage})

    def _reply(self, status, body):
        data = json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
