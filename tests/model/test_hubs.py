"""Downloads through the hubs' real SDKs, from a hub on loopback, and the cache that they fill."""

import asyncio
import json
import os
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest

from tests.hub import TOKEN, Hub
from tests.model.ggufs import write_gguf
from xinf.cluster.launches import from_request
from xinf.errors import ConflictError, InvalidRequestError, LaunchError
from xinf.model.cache import list_cached, remove_cached, repo_folder
from xinf.model.download import fetch, survey
from xinf.model.local import find_projector
from xinf.model.resolve import resolve
from xinf.model.spec import HubRepo
from xinf.protocol.management import LaunchRequest

USUAL = "chat-Q4_K_M.gguf"
PARTS = ["F16/chat-F16-00001-of-00002.gguf", "F16/chat-F16-00002-of-00002.gguf"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {name: write_gguf(tmp_path / "hub" / name) for name in [USUAL, *PARTS]}
    with Hub(files) as running:
        for name, value in {
            "HF_ENDPOINT": running.url,
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_CACHE": tmp_path / "hf",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "MODELSCOPE_ENDPOINT": running.url,
            "MODELSCOPE_HOME": tmp_path / "modelscope",
            "MODELSCOPE_CACHE": tmp_path / "modelscope",
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "XINF_HOME": tmp_path / "home",
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        yield running


def download(repo):
    return asyncio.run(fetch(repo, lambda *_: None))


@pytest.mark.parametrize(("name", "prefix"), [("huggingface", ""), ("modelscope", "modelscope:")])
def test_a_gguf_is_surveyed_downloaded_listed_and_deleted_by_itself(hub, name, prefix):
    found = asyncio.run(survey(HubRepo("acme/chat", hub=name)))
    assert (found.format, found.quantization, found.pinned.gguf) == ("ggufv2", "Q4_K_M", USUAL)
    assert found.config["num_hidden_layers"] == 3
    assert found.weight_bytes == hub.files[USUAL].stat().st_size
    assert list_cached() == []

    hub.transfers.clear()
    first = download(large := HubRepo("acme/chat", hub=name, gguf="f16"))
    assert [file for file, _ in hub.transfers] == PARTS
    assert first.read_bytes() == hub.files[PARTS[0]].read_bytes()
    usual = download(found.pinned)

    hub.requests.clear()
    assert download(large) == first
    assert asyncio.run(survey(found.pinned)) == found
    assert hub.requests == []

    sizes = {entry.model_version: entry.size_bytes for entry in list_cached()}
    version = f"{prefix}acme/chat/{PARTS[0]}"
    assert sizes == {
        f"{prefix}acme/chat/{USUAL}": found.weight_bytes,
        version: sum(hub.files[part].stat().st_size for part in PARTS),
    }
    for source in (large, first):
        with pytest.raises(ConflictError, match="used by 'big'"):
            remove_cached(version, {"big": source, "small": found.pinned}, dry_run=False)
    blob = first.resolve()
    assert len(remove_cached(version, {"small": found.pinned}, dry_run=False)) == 2
    assert (blob.exists(), usual.exists()) == (False, True)
    remove_cached(f"{prefix}acme/chat", {}, dry_run=False)
    assert not repo_folder(large).exists()


def test_a_projector_comes_with_the_first_quantization_and_goes_with_the_last(hub, tmp_path):
    hub.files["mmproj-F16.gguf"] = write_gguf(tmp_path / "hub" / "mmproj-F16.gguf")
    large, usual = (download(HubRepo("acme/chat", gguf=each)) for each in ("f16", USUAL))
    assert [file for file, _ in hub.transfers] == ["mmproj-F16.gguf", *PARTS, USUAL]
    projector = usual.with_name("mmproj-F16.gguf")
    assert find_projector(large) == find_projector(usual) == projector
    for name, is_kept in ((USUAL, True), (PARTS[0], False)):
        remove_cached(f"acme/chat/{name}", {}, dry_run=False)
        assert projector.exists() == is_kept


def test_code_is_fetched_only_once_a_launch_trusts_it(hub, tmp_path):
    classes = {"AutoModel": "network.Net", "AutoConfig": "acme/base--settings.Config"}
    texts = dict.fromkeys(["tokenizer.json", "model.safetensors", "network.py", "layers.py"], "{}")
    for name, text in (texts | {"config.json": json.dumps({"auto_map": classes})}).items():
        hub.files[name] = tmp_path / "hub" / name
        hub.files[name].write_text(text)

    def code_after(**fields):
        request = LaunchRequest(model_name="acme/chat", **fields)
        folder = download(from_request(request, resolve(request, {})).spec.source)
        return {path.name for path in folder.glob("*.py")}

    with mock.patch.dict(os.environ, XINF_ALLOW_REMOTE_CODE="1"):
        assert code_after() == set()
        assert code_after(trust_remote_code=True) == {"network.py", "layers.py"}
        hub.requests.clear()
        assert code_after(trust_remote_code=True)
    assert hub.requests == []


def test_deleting_reaches_nothing_outside_the_cache(hub, tmp_path):
    own = write_gguf(tmp_path / "own" / "mine.gguf")
    snapshot = download(HubRepo("acme/chat")).parent
    (snapshot / "mine.gguf").symlink_to(own)
    (tmp_path / "hf" / "models--me--linked").symlink_to(own.parent)
    for version in (str(own), str(own.parent), "../own", "acme/chat/../../../../own", "me/linked"):
        assert remove_cached(version, {}, dry_run=False) == []
    assert remove_cached("acme/chat", {}, dry_run=False)
    assert (snapshot.exists(), own.exists()) == (False, True)


def test_a_missing_quantization_lists_those_that_the_repository_has(hub):
    with pytest.raises(InvalidRequestError, match=r"Choose from F16, Q4_K_M\."):
        asyncio.run(survey(HubRepo("acme/chat", gguf="Q2_K")))


def test_a_token_opens_a_gated_repository(hub, monkeypatch):
    with pytest.raises(LaunchError, match="is gated"):
        asyncio.run(survey(HubRepo("acme/gated")))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert download(asyncio.run(survey(HubRepo("acme/gated"))).pinned).name == USUAL


def test_a_dropped_connection_is_resumed(hub):
    hub.files[USUAL].write_bytes(content := os.urandom(24 * 2**20))
    hub.hang_up_at = 12 * 2**20
    assert download(HubRepo("acme/chat")).read_bytes() == content
    assert [start > 0 for _, start in hub.transfers] == [False, True]


def test_a_damaged_partial_file_is_thrown_away_and_not_served(hub):
    repo = HubRepo("acme/chat")
    partial = Path(repo_folder(repo), "blobs", f"{hub.digest(USUAL)}.xinf.incomplete")
    partial.parent.mkdir(parents=True)
    partial.write_bytes(b"not what the file begins with")
    with pytest.raises(LaunchError, match="damaged"):
        download(repo)
    assert download(repo).read_bytes() == hub.files[USUAL].read_bytes()


@pytest.mark.skipif(find_spec("openmind_hub") is not None, reason="the SDK is installed")
def test_a_missing_sdk_says_what_to_install(hub):
    with pytest.raises(InvalidRequestError, match=r"pip install 'xinf\[openmind\]'"):
        download(HubRepo("acme/chat", hub="openmind_hub"))
