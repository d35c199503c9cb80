from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import xinf
from tests.contexts.stock import save_adapter, stock_model
from tests.servers import SMOL, Server

ADMIN = "the operator's key"
POOL = 256  # tokens
QUOTA = 12


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def smol_files():
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(SMOL, allow_patterns=patterns, ignore_patterns="*/*"))


@pytest.fixture(scope="module")
def stock(smol_files):
    return stock_model(smol_files)


@pytest.fixture(scope="module")
def loras(smol_files, tmp_path_factory):
    """Two adapters of SmolLM2."""
    shapes = {"all": {}, "attention": {"r": 8, "target_modules": ["q_proj", "v_proj"]}}
    return {
        name: save_adapter(smol_files, tmp_path_factory.mktemp(name), size=0.15, **shape)
        for name, shape in shapes.items()
    }


@pytest.fixture(scope="module")
def site(loras, tmp_path_factory):
    """A server with keys, and SmolLM2 as "smol" with a small pool and the adapter "all"."""
    env = {"XINF_MAX_CONTEXTS": str(QUOTA)}
    with Server(tmp_path_factory.mktemp("home"), env, api_key=ADMIN) as server:
        adapters = {"lora_list": [{"lora_name": "all", "local_path": str(loras["all"])}]}
        server.launch(SMOL, model_uid="smol", kv_cache_tokens=POOL, peft_model_config=adapters)
        yield server


@pytest.fixture
def client(site):
    """Each test's contexts are deleted after it, and must then have returned every page."""
    with xinf.RESTfulClient(site.url, ADMIN) as client:
        yield client
        for context in client.list_contexts():
            context.delete()
        assert site.get("/v1/models/smol/stats").json()["used_pages"] == 0
