"""A local model hub that serves real files, and can stall, hang up or refuse."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import hf_hub_download

from tests.servers import SMOL

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_for_the_tests"
SMOL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


def smol_files(weights=True):
    names = [*SMOL_FILES, "model.safetensors"] if weights else SMOL_FILES
    return {name: Path(hf_hub_download(SMOL, name)) for name in names}


class Hub(ThreadingHTTPServer):
    """Has the files as "acme/chat", and as "acme/gated" for those who send `TOKEN`.

    It answers Hugging Face's routes, and the two of ModelScope's that a download takes.
    """

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.transfers = []  # each file that was sent, and the byte at which it began
        self.trickle = False  # after the first 32 MiB of a file, send next to nothing
        self.hang_up_at = None  # once, after this many bytes of a file or a range
        self.has_ranges = True  # with an end, and not only from a byte on
        self.range_bytes = 0
        self.open_transfers = 0
        self._digests = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def digest(self, name):
        if name not in self._digests:
            with self.files[name].open("rb") as file:
                self._digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._digests[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(path := unquote(url.path))
        name = path.partition("/resolve/")[2].partition("/")[2]
        name = parse_qs(url.query).get("FilePath", [name])[0]
        sizes = {name: file.stat().st_size for name, file in hub.files.items()}
        if "/acme/chat/" not in path and "/acme/gated/" not in path:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
            self._reply(200, {}, json.dumps(tree).encode())
        elif path.endswith("/repo/files"):
            files = [{"Path": n, "Size": s, "Sha256": hub.digest(n)} for n, s in sizes.items()]
            self._reply(200, {}, json.dumps({"Code": 200, "Data": {"Files": files}}).encode())
        elif "/acme/gated/" in path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._reply(403, {"X-Error-Code": "GatedRepo"})
        elif name in hub.files:
            self._send_file(name, sizes[name])
        else:
            self._reply(404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _send_file(self, name, size):
        hub = self.server
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start = int(first)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hub.digest(name)}
        if last and hub.has_ranges:
            with hub.files[name].open("rb") as source:
                source.seek(start)
                body = source.read(int(last) + 1 - start)
            headers["Content-Length"] = len(body)
            if hub.hang_up_at and len(body) > hub.hang_up_at:
                body, hub.hang_up_at = body[: hub.hang_up_at], None
            hub.range_bytes += len(body)
            self._reply(206, headers, body)
            return
        start = 0 if last else start
        if start:
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        self._reply(206 if start else 200, headers | {"Content-Length": size - start})
        if self.command == "HEAD":
            return
        hub.transfers.append((name, start))
        hub.open_transfers += 1
        with hub.files[name].open("rb") as source, suppress(ConnectionError):
            source.seek(start)
            while block := source.read(1 if self._is_stalled(source) else 2**20):
                self.wfile.write(block)
                time.sleep(0.02 if self._is_stalled(source) else 0.005)
                if hub.hang_up_at and source.tell() >= hub.hang_up_at:
                    hub.hang_up_at = None
                    break
        hub.open_transfers -= 1

    def _is_stalled(self, source):
        return self.server.trickle and source.tell() >= 32 * 2**20

    def log_message(self, *_):
        pass
