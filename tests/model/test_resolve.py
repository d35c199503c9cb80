import pytest

from tests.servers import SMOL
from xinf.engine.options import EngineOptions
from xinf.errors import InvalidRequestError, NotFoundError
from xinf.model.backends import choose_backend
from xinf.model.catalog import builtin_families
from xinf.model.download import has_all_weights
from xinf.model.downloader import needed_files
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
    with pytest.raises(NotFoundError, match=r"The catalog has gpt-2\."):
        spec_of("gpt2")


def test_a_folder_is_a_source_by_name_or_by_model_path(smol_folder):
    assert spec_of(str(smol_folder)).source == smol_folder.resolve()
    spec = spec_of("smollm2-instruct", model_path=str(smol_folder))
    assert (spec.source, spec.family) == (smol_folder.resolve(), "smollm2-instruct")


@pytest.mark.parametrize("path", ["/no/such/folder", "~nobody-at-all/x", "/" + "x" * 1000])
def test_a_folder_that_holds_no_model_is_refused(path):
    with pytest.raises(InvalidRequestError, match=r"no config\.json"):
        spec_of(path)


def test_every_catalog_model_has_a_backend():
    for family in builtin_families().values():
        for variant in family.model_specs:
            size = variant.model_size_in_billions
            spec = spec_of(family.model_name, model_size_in_billions=size)
            assert spec.source == HubRepo(variant.model_id)
            assert choose_backend(spec, None)


def test_a_backend_says_why_it_cannot_run_a_model():
    with pytest.raises(InvalidRequestError, match=r"Transformers: .* not ggufv2"):
        choose_backend(spec_of(SMOL, model_format="ggufv2"), "transformers")


def test_engine_options_may_be_strings_and_use_vllms_names():
    backend = choose_backend(spec_of(SMOL), None)({"max_model_len": "64", "tuned_kernels": "false"})
    assert backend.options == EngineOptions(context_length=64, tuned_kernels=False)


def test_only_one_copy_of_the_weights_is_downloaded_and_no_code():
    junk = ["README.md", "modeling.py", "onnx/config.json", "consolidated.safetensors", "x.gguf"]
    names = [*junk, "pytorch_model.bin", "config.json", "tokenizer.json"]
    assert needed_files(names) == ["config.json", "tokenizer.json", "pytorch_model.bin"]
    assert needed_files([*names, "model.safetensors"])[2:] == ["model.safetensors"]


def test_a_download_that_lacks_a_shard_does_not_count_as_cached(tmp_path):
    index = '{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    (tmp_path / "model-1.safetensors").touch()
    assert not has_all_weights(tmp_path)
    (tmp_path / "model-2.safetensors").touch()
    assert has_all_weights(tmp_path)
