"""Peers that need an environment of their own, which takes minutes and gigabytes."""

import json
import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import requests
from uv import find_uv_bin

from benchmarks.servers import CONTEXT_LENGTH, MODEL_UID, SLOTS, Server, Setup
from benchmarks.weights import CACHE
from tests.environments.builds import HOME, install_vllm

XINFERENCE = "xinference==4.1.0"


class Vllm(Server):
    """The CPU build, in float32 and compiled, which is its fastest here."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        with patch.dict(os.environ, XINF_HOME=str(HOME)):
            self._home = install_vllm().parents[1]
        self.variables = {
            "LD_PRELOAD": str(self._home / "lib/libiomp5.so"),
            "VLLM_CPU_KVCACHE_SPACE": "2",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
        }

    def command(self, port: int) -> list[str]:
        return [
            str(self._home / "bin/vllm"),
            "serve",
            str(self.checkpoint),
            f"--served-model-name={MODEL_UID}",
            "--host=127.0.0.1",
            f"--port={port}",
            "--dtype=float32",
            f"--max-model-len={CONTEXT_LENGTH}",
            f"--max-num-seqs={SLOTS}",
        ]


class Xinference(Server):
    """On its Transformers engine, in float32."""

    health_route = "/v1/models"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._home = _environment(
            "xinference", XINFERENCE, "torch==2.13.0", "transformers", "accelerate"
        )
        self.variables = {
            "XINFERENCE_HOME": str(self._home / "home"),
            "XINFERENCE_ENABLE_VIRTUAL_ENV": "0",
            "XINFERENCE_AUTH_ADVANCED": "0",
        }

    def command(self, port: int) -> list[str]:
        return [str(self._home / "bin/xinference-local"), "--host=127.0.0.1", f"--port={port}"]

    def load(self, url: str) -> None:
        tokenizer = json.loads((self.checkpoint / "tokenizer_config.json").read_bytes())
        spec = {"model_format": "pytorch", "model_size_in_billions": 1, "quantization": "none"}
        family = {
            "version": 2,
            "model_name": MODEL_UID,
            "model_family": MODEL_UID,
            "model_lang": ["en"],
            "model_ability": ["generate", "chat"],
            "context_length": CONTEXT_LENGTH,
            "architectures": json.loads((self.checkpoint / "config.json").read_bytes())[
                "architectures"
            ],
            "chat_template": tokenizer["chat_template"],
            "stop": [tokenizer["eos_token"]],
            "stop_token_ids": [],
            "model_specs": [spec | {"model_uri": str(self.checkpoint)}],
        }
        launch = {"model_name": MODEL_UID, "model_uid": MODEL_UID, "model_engine": "Transformers"}
        for route, body in (
            ("model_registrations/LLM", {"model": json.dumps(family), "persist": False}),
            ("models", launch | spec | {"torch_dtype": "float32", "max_num_seqs": SLOTS}),
        ):
            if not (reply := requests.post(f"{url}/v1/{route}", json=body, timeout=600)).ok:
                raise RuntimeError(f"Xinference refused /v1/{route}: {reply.text}")


def _environment(name: str, *requirements: str) -> Path:
    """uv does not read pip's settings, so those that say where packages are get passed on."""
    folder, uv = CACHE / name, find_uv_bin()
    if not (folder / "complete").exists():
        index, links = os.environ.get("PIP_INDEX_URL"), os.environ.get("PIP_FIND_LINKS", "").split()
        sources = [f"--find-links={each}" for each in links] or ["--torch-backend=cpu"]
        sources += [f"--default-index={index}"] if index else []
        subprocess.run([uv, "venv", "--quiet", "--clear", folder], check=True)
        subprocess.run(
            [uv, "pip", "install", "--quiet", f"--python={folder}", *sources, *requirements],
            check=True,
        )
        # PyPI's build of it fails to import beside the CPU build of torch.
        subprocess.run(
            [uv, "pip", "uninstall", "--quiet", f"--python={folder}", "torchvision"], check=True
        )
        (folder / "complete").touch()
    return folder


PEERS: dict[str, type[Server]] = {"vLLM": Vllm, "Xinference": Xinference}
