"""The built-in engine, with a child server beside it. Its load or a step can be made to hang."""

import os
import subprocess
import threading
from pathlib import Path

from xinf.model.backends import register_backend
from xinf.model.llm.transformers.backend import TransformersBackend


@register_backend
class FaultyBackend(TransformersBackend):
    name = "Faulty"
    priority = cpu_priority = -100

    def load(self, spec, path, cache_dir, grant):
        self.child_server = subprocess.Popen(["sleep", "3600"])
        print(f"Process {os.getpid()} has started its child server.")
        if (Path(os.environ["XINF_HOME"]) / "hang-loads").exists():
            threading.Event().wait()
        engine = super().load(spec, path, cache_dir, grant)
        execute = engine._execute

        def execute_or_hang(step):
            if (Path(os.environ["XINF_HOME"]) / f"hang-{os.getpid()}").exists():
                threading.Event().wait()
            return execute(step)

        engine._execute = execute_or_hang
        return engine
