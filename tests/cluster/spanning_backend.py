"""The built-in engine on rank 0, which first waits for its other parts to call in."""

import json
import os
import socket
import time
from dataclasses import asdict

from xinf.engine.engine import EngineInfo
from xinf.model.backends import register_backend
from xinf.model.llm.transformers.backend import TransformersBackend


class Bystander:
    info = EngineInfo(context_length=8, vocab_size=8, device="cpu", summary="a bystander")
    step_seconds = 0.0

    def start(self, emit):
        pass

    def stats(self):
        return self


@register_backend
class SpanningBackend(TransformersBackend):
    name = "Spanning"
    priority = cpu_priority = -200
    max_workers = 2
    preload = ()

    def load(self, spec, path, cache_dir, grant):
        node, seen = grant.node, {"pid": os.getpid(), "debug": os.environ.get("NCCL_DEBUG")}
        print(f"Granted {json.dumps(asdict(grant) | seen)}")
        meeting = node.head_host, node.head_port
        if node.rank == 0:
            with socket.create_server(meeting) as server:
                server.accept()[0].close()
            return super().load(spec, path, cache_dir, grant)
        while True:
            try:
                socket.create_connection(meeting).close()
            except ConnectionRefusedError:
                time.sleep(0.05)
            else:
                return Bystander()
