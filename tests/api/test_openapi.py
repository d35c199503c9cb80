"""The OpenAPI file, and requests that schemathesis makes up from it."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.scripted import write_scripted_model
from tests.servers import Server

SECRET = "for this test only"
CONFIG = """
[[operations]]
include-name = "POST /v1/cluster/join" # a stale challenge is a 503, so that the worker asks again
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]
"""


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/chat/completions", "response_format"),
        ("/v1/completions", "echo"),
        ("/v1/responses", "previous_response_id"),
        ("/v1/messages", "stop_sequences"),
        ("/v1/messages/count_tokens", "system"),
        ("/v1/tokenize", "add_special_tokens"),
    ],
)
def test_the_file_describes_each_body_and_no_status_that_is_never_sent(server, path, field):
    file = server.get("/openapi.json").json()
    operation = file["paths"][path]["post"]
    name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    assert field in file["components"]["schemas"][name.rpartition("/")[2]]["properties"]
    assert set(operation["responses"]) == {"200", "4XX"}


@pytest.fixture
def sealed(tmp_path):
    """A server whose made-up launches and deletions can reach no hub and no real cache."""
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))  # and never listens
        nowhere = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        addresses = "HF_ENDPOINT MODELSCOPE_ENDPOINT http_proxy https_proxy HTTP_PROXY HTTPS_PROXY"
        folders = "HOME XDG_CACHE_HOME HF_HOME HF_HUB_CACHE MODELSCOPE_CACHE"
        env = dict.fromkeys(addresses.split(), nowhere)
        env |= {name: str(tmp_path / name) for name in folders.split()}
        env |= {"HF_HUB_OFFLINE": "1", "no_proxy": "", "NO_PROXY": ""}
        with Server(tmp_path / "home", env, api_key=SECRET) as server:
            model = write_scripted_model(tmp_path / "model")
            server.launch(model, model_uid="scripted", context_length=512)
            yield server


def fuzz(server, folder, *options):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {SECRET}", "--checks", "not_a_server_error"]
    command += ["--seed", "1", "--phases", "fuzzing", "--no-shrink", "--continue-on-failure"]
    command += ["--suppress-health-check", "all", "--generation-database", "none", *options]
    env = os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py"))}
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_no_made_up_request_gets_a_500(sealed, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    inference = "^/v1/(chat|completions|responses|messages|tokenize|detokenize)"
    fuzz(sealed, tmp_path, "--include-path-regex", inference, "--max-examples", "25")
    finished = re.findall(r"^xinf_requests_total\S+ (\S+)$", sealed.get("/metrics").text, re.M)
    assert sum(map(float, finished)) > 0
    assert sealed.delete("/v1/models/scripted").ok  # or it could be scaled to many processes
    fuzz(sealed, tmp_path, "--exclude-path-regex", inference, "--max-examples", "10")
    assert "Traceback" not in sealed.log
