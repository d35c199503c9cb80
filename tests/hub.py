"""A local model hub that serves real files, and can stall or refuse."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.servers import SMOL

COMMIT = "c0ffee" + "0" * 34
SMOL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


def smol_files(weights=True):
    names = [*SMOL_FILES, "model.safetensors"] if weights else SMOL_FILES
    return {name: Path(hf_hub_download(SMOL, name)) for name in names}


class Hub(ThreadingHTTPServer):
    """Has the repository "acme/chat", and "acme/gated", which nobody may download."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.trickle = False  # after the first 32 MiB of a file, send next to nothing
        self.open_transfers = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        hub.requests.append(path)
        name = path.rpartition("/")[2]
        if "/acme/chat/" not in path and "/acme/gated/" not in path:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": "0"}
                for name, file in hub.files.items()
            ]
            self._reply(200, {}, json.dumps(tree).encode())
        elif "/acme/gated/" in path:
            self._reply(403, {"X-Error-Code": "GatedRepo"})
        elif name in hub.files:
            self._send_file(name)
        else:
            self._reply(404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _send_file(self, name):
        hub, file = self.server, self.server.files[name]
        etag = hashlib.sha1(name.encode()).hexdigest()
        size = file.stat().st_size
        self._reply(200, {"X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": size})
        if self.command == "HEAD":
            return
        hub.open_transfers += 1
        with file.open("rb") as source, suppress(ConnectionError):
            while block := source.read(1 if self._is_stalled(source) else 2**20):
                self.wfile.write(block)
                time.sleep(0.02 if self._is_stalled(source) else 0.005)
        hub.open_transfers -= 1

    def _is_stalled(self, source):
        return self.server.trickle and source.tell() >= 32 * 2**20

    def log_message(self, *_):
        pass
