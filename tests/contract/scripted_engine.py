"""An engine whose prompt, read as bytes, names the fault that it should show."""

import itertools
import json
import os
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from xinf.engine.engine import EngineInfo
from xinf.model.llm.outside.backend import OutsideBackend
from xinf.model.llm.outside.child import Command
from xinf.model.llm.outside.dialect import Dialect, Progress


class ScriptedBackend(OutsideBackend):
    name = "Scripted"
    reserved = frozenset({"api_key"})

    @classmethod
    def why_not(cls, spec, device_kind, here):
        return None

    def read_config(self, path):
        return {}

    def command(self, plan):
        argv = [sys.executable, __file__, str(plan.address.port), *self.options.extra]
        return Command(argv, {"KEY": plan.address.key})

    def dialect(self, plan, child):
        return ScriptedDialect(EngineInfo(plan.context_length, 256, "cpu", "scripted"))


class ScriptedDialect(Dialect):
    route = "/"

    def body(self, request):
        return {"script": bytes(request.prompt).decode()}

    def reader(self, request):
        return lambda event: Progress(tuple(event["ids"]))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, b"{}")

    def do_POST(self):
        script = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["script"]
        if script == "refuse":
            self.reply(400, b'{"error": {"message": "no thanks"}}')
            return
        self.reply(200, b': a comment\r\n\r\ndata: {"ids": [0]}\r\n\r\n', length=2**30)
        match script:
            case "complain":
                self.wfile.write(b'data: {"error": "out of luck"}\n\n')
            case "garble":
                self.wfile.write(b"data: {oops\n\n")
            case "stall":
                self.rfile.read(1)
            case "hang up":
                pass
            case _:
                with suppress(ConnectionError):
                    for token in itertools.count(1, 2):
                        self.wfile.write(b'data: {"ids": [%d, %d]}\n\n' % (token, token + 1))

    def reply(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    if "fail" in sys.argv:
        print(os.environ["KEY"], os.environ.get("XINF_API_KEY"))
        sys.exit(3)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
