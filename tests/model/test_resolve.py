import pytest

from tests.model.ggufs import write_gguf
from tests.servers import SMOL
from xinf.errors import InvalidRequestError, NotFoundError
from xinf.model.catalog import builtin_families
from xinf.model.resolve import resolve
from xinf.model.spec import HubRepo
from xinf.protocol.management import LaunchRequest


def spec_of(name, **fields):
    return resolve(LaunchRequest(model_name=name, **fields), builtin_families())


def test_a_catalog_name_gives_the_familys_first_model():
    assert spec_of("SmolLM2-Instruct").source == HubRepo(SMOL)


@pytest.mark.parametrize("size", [1.5, "1.5", "1_5", "1.50"])
def test_a_size_may_be_spelled_in_any_of_xinferences_ways(size):
    spec = spec_of("qwen2.5-instruct", model_size_in_billions=size)
    assert spec.source == HubRepo("Qwen/Qwen2.5-1.5B-Instruct")


def test_a_missing_size_lists_the_real_ones():
    with pytest.raises(InvalidRequestError, match=r"0\.135, 0\.36, 1\.7"):
        spec_of("smollm2-instruct", model_size_in_billions=7)


def test_a_misspelled_name_lists_the_near_ones():
    with pytest.raises(NotFoundError, match=r"The catalog has gpt-2\b"):
        spec_of("gpt2")


def test_a_folder_is_a_source_by_name_or_by_model_path(smol_folder):
    assert spec_of(str(smol_folder)).source == smol_folder.resolve()
    spec = spec_of("smollm2-instruct", model_path=str(smol_folder))
    assert (spec.source, spec.family) == (smol_folder.resolve(), "smollm2-instruct")


@pytest.mark.parametrize("path", ["/no/such/folder", "~nobody-at-all/x", "/" + "x" * 1000])
def test_a_folder_that_holds_no_model_is_refused(path):
    with pytest.raises(InvalidRequestError, match=r"no config\.json"):
        spec_of(path)


@pytest.mark.parametrize(
    ("fields", "source"),
    [
        ({}, HubRepo("Qwen/QwQ-32B")),
        ({"quantization": "int4"}, HubRepo("Qwen/QwQ-32B-AWQ")),
        ({"download_hub": "modelscope"}, HubRepo("Qwen/QwQ-32B", hub="modelscope")),
        ({"model_format": "ggufv2"}, HubRepo("unsloth/QwQ-32B-GGUF", gguf="Q4_K_M")),
        ({"model_engine": "llama.cpp"}, HubRepo("unsloth/QwQ-32B-GGUF", gguf="Q4_K_M")),
        ({"quantization": "q8_0"}, HubRepo("unsloth/QwQ-32B-GGUF", gguf="Q8_0")),
    ],
)
def test_a_launchs_fields_pick_among_a_familys_models(fields, source):
    assert spec_of("qwq-32b", **fields).source == source


def test_a_quantization_fills_in_a_hub_id():
    spec = spec_of(
        "qwen2.5-instruct", model_format="gptq", model_size_in_billions=7, quantization="Int8"
    )
    assert spec.source == HubRepo("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int8")


def test_the_operators_hub_is_used_where_it_has_the_model(monkeypatch):
    monkeypatch.setenv("XINF_DOWNLOAD_HUB", "modelscope")
    assert spec_of("qwen3").source.hub == spec_of("acme/chat").source.hub == "modelscope"
    assert spec_of("gpt-2").source.hub == "huggingface"


@pytest.mark.parametrize("name", ["gpt-2", "acme/chat"])
def test_a_hub_that_cannot_supply_the_model_is_refused(name):
    with pytest.raises(InvalidRequestError, match="huggingface") as refusal:
        spec_of(name, download_hub="csghub")
    assert refusal.value.param == "download_hub"


@pytest.mark.parametrize(
    ("name", "fields", "gguf"),
    [
        ("acme/chat", {}, None),
        ("acme/chat", {"quantization": "4-bit"}, None),
        ("acme/chat", {"quantization": "IQ4_XS"}, "IQ4_XS"),
        ("acme/chat", {"model_format": "ggufv2"}, "auto"),
        ("acme/chat-GGUF", {}, "auto"),
    ],
)
def test_a_hub_id_asks_for_gguf_files_when_the_launch_does(name, fields, gguf):
    assert spec_of(name, **fields).source == HubRepo(name, gguf=gguf)


@pytest.mark.parametrize("name", ["qwen3", "acme/chat"])
def test_the_launchs_thinking_default_is_carried(name):
    assert spec_of(name, enable_thinking=False).enable_thinking is False


def test_a_gguf_file_is_a_model_and_keeps_its_name_if_it_is_a_link(tmp_path):
    (link := tmp_path / "house-Q8_0.gguf").symlink_to(write_gguf(tmp_path / "blob"))
    spec = spec_of(str(link))
    assert (spec.name, spec.source) == ("house-Q8_0", link)
    assert (spec.format, spec.quantization) == ("ggufv2", "Q8_0")
    assert spec_of("qwen3", model_path=str(link)).format == "ggufv2"
    for field, value in [("quantization", "Q4_0"), ("model_format", "pytorch")]:
        with pytest.raises(InvalidRequestError) as refusal:
            spec_of(str(link), **{field: value})
        assert refusal.value.param == field


def test_a_folder_of_gguf_files_is_picked_from_by_quantization(tmp_path):
    usual = write_gguf(tmp_path / "m-Q4_K_M.gguf")
    first, second = (write_gguf(tmp_path / f"big/m-F16-0000{n}-of-00002.gguf") for n in (1, 2))
    assert spec_of(str(tmp_path)).source == usual
    assert spec_of(str(tmp_path), quantization="f16").source == first
    assert spec_of(str(second)).source == first
    second.unlink()
    with pytest.raises(InvalidRequestError, match=r"00002-of-00002\.gguf is missing"):
        spec_of(str(first))
