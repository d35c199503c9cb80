"""One stage's tensors from a hub on loopback, out of a checkpoint in two files."""

import asyncio
import json

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.hub import Hub
from xinf.errors import LaunchError
from xinf.model.blocks import Shard, files_of
from xinf.model.cache import find_cached, list_cached, remove_cached
from xinf.model.download import fetch, survey
from xinf.model.spec import HubRepo

MIB = 2**20
REPO = HubRepo("acme/chat")
LAST = Shard(index=1, count=2, start=1, end=2, kv_tokens=32)
FILES = {
    "model-1.safetensors": ["model.embed_tokens.weight", "model.layers.0.a", "model.layers.1.a"],
    "model-2.safetensors": ["model.layers.1.b", "model.norm.weight"],
}
HOMES = {name: file for file, names in FILES.items() for name in names}
TENSORS = {name: np.arange(3 * MIB // 4, dtype=np.int32) + n for n, name in enumerate(HOMES)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (folder := tmp_path / "repo").mkdir()
    for file, names in FILES.items():
        save_file({name: TENSORS[name] for name in names}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": HOMES}))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text("{}")
    with Hub({path.name: path for path in folder.iterdir()}) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setenv("XINF_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        yield running


def download(shard):
    return asyncio.run(fetch(REPO, lambda *_: None, shard))


def assert_has_the_last_stage(folder):
    held = {name: t for path in files_of(LAST, folder) for name, t in load_file(path).items()}
    own = {name: TENSORS[name] for name in list(HOMES)[2:]}
    np.testing.assert_equal(held, own | {"lm_head.weight": TENSORS["model.embed_tokens.weight"]})


def test_a_broken_connection_goes_on_and_the_blocks_then_need_no_hub(hub, monkeypatch):
    hub.hang_up_at = 2 * MIB
    assert_has_the_last_stage(folder := download(LAST))
    assert hub.hang_up_at is None
    assert hub.range_bytes == pytest.approx(12 * MIB, rel=0.001)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert download(LAST) == folder
    whole_bytes = sum(hub.files[file].stat().st_size for file in FILES)
    assert asyncio.run(survey(REPO)).weight_bytes == whole_bytes

    remove_cached(REPO.id, {}, dry_run=False)
    with pytest.raises(LaunchError, match="Could not download"):
        asyncio.run(survey(REPO))


def test_a_hub_that_ignores_ranges_gives_the_same_blocks_which_are_no_whole_model(hub):
    hub.has_ranges = False
    assert_has_the_last_stage(folder := download(LAST))
    assert find_cached(REPO) is None
    assert [entry.is_complete for entry in list_cached()] == [False]

    assert download(None) == find_cached(REPO) == folder
    assert [entry.is_complete for entry in list_cached()] == [True]
