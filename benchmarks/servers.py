"""How to start each server. A new peer is one subclass and an entry in `SERVERS`."""

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import ProcessTree, available_cores, serving
from benchmarks.weights import RANDOM_1B, checkpoint, gguf_of
from xinf.cli.private_server import free_port

MODEL_UID = "bench"
CONTEXT_LENGTH = 2048
SLOTS = 16
XINF = str(Path(sys.executable).with_name("xinf"))


@dataclass(frozen=True)
class Setup:
    model: str
    launch_flags: tuple[str, ...]


@dataclass(frozen=True)
class Running:
    url: str
    processes: ProcessTree


class Server(ABC):
    """The constructor fetches whatever the server needs, so that none of that is timed."""

    help_command: tuple[str, ...] = ()
    health_route = "/health"
    precision = "f16"  # of a GGUF, if it reads one
    variables: Mapping[str, str] = {}

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.checkpoint = checkpoint(setup.model)

    @abstractmethod
    def command(self, port: int) -> list[str]:
        """The command that serves `health_route` and OpenAI's chat route on this loopback port."""

    def load(self, url: str) -> None:  # noqa: B027
        """Load the model as `MODEL_UID`, where the command does not do so itself."""

    @contextmanager
    def start(self, home: Path) -> Iterator[Running]:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        env = {**os.environ, **self.variables, "XINF_HOME": str(home)}
        with serving(self.command(port), env, url, self.health_route) as processes:
            self.load(url)
            yield Running(url, processes)


class Xinf(Server):
    help_command = (XINF, "--help")
    context_length = CONTEXT_LENGTH

    def command(self, port: int) -> list[str]:
        return [XINF, "serve", "--port", str(port)]

    def load(self, url: str) -> None:
        self.launch(url, MODEL_UID)

    def model_and_flags(self) -> list[str]:
        model = str(self.checkpoint) if self.setup.model == RANDOM_1B else self.setup.model
        return [model, *self.setup.launch_flags]

    def launch(self, url: str, uid: str, *more_flags: str) -> None:
        flags = ["--endpoint", url, "--model-uid", uid, *more_flags]
        flags += ["--context-length", str(self.context_length)]
        command = [XINF, "launch", *self.model_and_flags(), *flags]
        launch = subprocess.run(command, capture_output=True, text=True)
        if launch.returncode:
            raise RuntimeError(f"xinf launch failed:\n{launch.stderr}")


class XinfInt8(Xinf):
    def model_and_flags(self) -> list[str]:
        return [*super().model_and_flags(), "--quantization", "int8"]


class LlamaCpp(Server):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.gguf = gguf_of(self.checkpoint, self.precision)

    def command(self, port: int) -> list[str]:
        return [
            sys.executable,
            str(Path(__file__).with_name("llama_cpp_server.py")),
            f"--model={self.gguf}",
            f"--alias={MODEL_UID}",
            f"--port={port}",
            f"--slots={SLOTS}",
            f"--context-length={CONTEXT_LENGTH}",
            f"--threads={available_cores()}",
        ]


class LlamaCppQ8(LlamaCpp):
    precision = "q8_0"


class LlamaCppThroughXinf(Xinf):
    """The same engine as `LlamaCpp`, with the same settings, so the difference is xinf's cost."""

    help_command = ()

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.gguf = gguf_of(self.checkpoint, self.precision)

    def model_and_flags(self) -> list[str]:
        options = {
            "--model-engine": "llama.cpp",
            "--max-num-seqs": SLOTS,
            "--n-threads": available_cores(),
            "--cache-ram-mib": 8192,  # llama.cpp's default, which xinf turns off
        }
        return [str(self.gguf), *(str(word) for option in options.items() for word in option)]


SERVERS: dict[str, type[Server]] = {
    "xinf": Xinf,
    "llama.cpp": LlamaCpp,
    "xinf-int8": XinfInt8,
    "llama.cpp-q8_0": LlamaCppQ8,
    "xinf+llama.cpp": LlamaCppThroughXinf,
}
RATIOS = (
    ("xinf", "llama.cpp"),
    ("xinf-int8", "llama.cpp-q8_0"),
    ("xinf+llama.cpp", "llama.cpp"),
    ("xinf", "vLLM"),
    ("xinf", "Xinference"),
)
