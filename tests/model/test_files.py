"""Which files make up a model, and what they say about it."""

import json
import struct

import gguf
import pytest

from tests.model.ggufs import write_gguf
from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.cache import has_all_weights
from xinf.model.files import choose_gguf, needed_files, projector_for, weight_files
from xinf.model.gguf import file_type, read_metadata
from xinf.model.local import find_projector
from xinf.model.memory import Architecture
from xinf.model.survey import Survey

INDEX = "model.safetensors.index.json"
REPO = [
    "README.md",
    "mmproj-F16.gguf",
    "Qwen3-8B-Q2_K.gguf",
    "Qwen3-8B-Q2_K_L.gguf",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "qwen3-8b-fp16.gguf",
    "BF16/Qwen3-8B-BF16-00001-of-00002.gguf",
    "BF16/Qwen3-8B-BF16-00002-of-00002.gguf",
]


def test_metadata_is_read_as_llama_cpps_own_reader_reads_it(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    fields = gguf.GGUFReader(path).fields
    expected = {key: field.contents() for key, field in fields.items() if key[:5] != "GGUF."}
    assert read_metadata(path) == expected


def test_quantizations_have_llama_cpps_names():
    for kind in gguf.LlamaFileType:
        if kind.value <= 40:
            assert file_type({"general.file_type": kind.value}) == kind.name.partition("_")[2]


@pytest.mark.parametrize(("kv_heads", "values"), [(2, 3 * 2 * 2 * 16), ([0, 2, 0], 2 * 2 * 16)])
def test_a_gguf_is_surveyed_in_transformers_terms(tmp_path, kv_heads, values):
    path = write_gguf(tmp_path / "m.gguf", kv_heads=kv_heads)
    found = Survey.of_path(path)
    assert (found.format, found.quantization) == ("ggufv2", "Q8_0")
    assert found.weight_bytes == path.stat().st_size
    model = Architecture.from_config(found.config)
    assert (model.context_length, model.kv_values_per_token) == (4096, values)


def header(keys, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, 0, keys) + rest


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "does not begin"),
        (b"version https://git-lfs", "does not begin"),
        (header(0, version=1), "version is 1"),
        (header(1), "ends inside"),
        (header(2**60), "claims more"),
        (header(1, struct.pack("<Q", 2**62)), "claims more"),
        (header(1, struct.pack("<QIIQ", 0, 9, 0, 2**62)), "claims more"),
        (header(1, struct.pack("<QIIQ", 0, 9, 9, 1)), "unknown type"),
    ],
)
def test_a_damaged_gguf_is_refused_with_its_fault(tmp_path, content, cause):
    (path := tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(LaunchError, match=rf"bad\.gguf .* {cause}"):
        read_metadata(path)


@pytest.mark.parametrize(
    ("settings", "storage"),
    [
        (None, ("pytorch", "none")),
        ({"quant_method": "gptq", "bits": 8}, ("gptq", "Int8")),
        ({"quant_method": "awq", "bits": 4}, ("awq", "Int4")),
        ({"quant_method": "fp8"}, ("fp8", "fp8")),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, ("bnb", "4-bit")),
        ({"load_in_8bit": True}, ("bnb", "8-bit")),
    ],
)
def test_a_config_shows_how_its_weights_are_stored(tmp_path, settings, storage):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    found = Survey.of_path(tmp_path)
    assert (found.format, found.quantization) == storage


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        ("auto", REPO[4:5]),
        ("q2_k", REPO[2:3]),
        ("UD-Q4_K_XL", REPO[5:6]),
        ("F16", REPO[6:7]),
        ("bf16", REPO[7:]),
        ("Qwen3-8B-BF16.gguf", REPO[7:]),
    ],
)
def test_a_quantization_picks_its_files_and_no_others(wanted, chosen):
    assert choose_gguf(REPO, wanted, "acme/chat") == chosen


@pytest.mark.parametrize(
    ("names", "wanted", "advice"),
    [
        (REPO, "Q3_K_M", "Choose from BF16, Q2_K, Q2_K_L, Q4_K_M, UD-Q4_K_XL, FP16."),
        (REPO[:-1], "BF16", "lacks BF16/Qwen3-8B-BF16-00002-of-00002.gguf"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "auto", "quantization: a-Q4_0.gguf, b-Q4_0.gguf."),
        (["mmproj-F16.gguf"], "auto", "has no GGUF file."),
    ],
)
def test_a_choice_that_cannot_be_made_says_what_there_is(names, wanted, advice):
    with pytest.raises(InvalidRequestError) as refusal:
        choose_gguf(names, wanted, "acme/chat")
    assert advice in refusal.value.message


def test_only_one_copy_of_the_weights_is_downloaded_and_no_code():
    junk = ["README.md", "modeling.py", "onnx/config.json", "consolidated.safetensors", "x.gguf"]
    names = [*junk, "pytorch_model.bin", "config.json", "tokenizer.json"]
    assert needed_files(names, None, "") == ["config.json", "tokenizer.json", "pytorch_model.bin"]
    assert needed_files([*names, "model.safetensors"], None, "")[2:] == ["model.safetensors"]
    assert needed_files(["config.json", "x.gguf"], None, "") == ["x.gguf"]


def test_code_is_downloaded_for_a_launch_that_trusts_it():
    names = ["config.json", "modeling.py", "model.safetensors"]
    assert needed_files([*names, "examples/demo.py"], None, "", with_code=True) == names


@pytest.mark.parametrize(
    ("weights", "others"),
    [
        (["layers-0.safetensors", "outside.safetensors"], [INDEX]),
        (["model-1.safetensors", "mtp.safetensors"], [INDEX, "consolidated.safetensors"]),
        (["model.safetensors-00001-of-00001.safetensors"], [INDEX, "adapter_model.safetensors"]),
        (["model.safetensors"], ["model.fp32-00001-of-00002.safetensors", "extra.safetensors"]),
        (["pytorch_model.bin"], ["pytorch_model.fp16.bin", "model.fp16.safetensors"]),
    ],
)
def test_the_weights_are_an_indexs_shards_by_any_name_and_no_second_precision(weights, others):
    assert weight_files([*others, *weights]) == weights


def test_a_download_that_lacks_a_shard_does_not_count_as_cached(tmp_path):
    index = '{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    (tmp_path / "model-1.safetensors").touch()
    assert not has_all_weights(tmp_path)
    (tmp_path / "model-2.safetensors").touch()
    assert has_all_weights(tmp_path)


def test_a_projector_is_fetched_before_its_model_and_found_again_on_disk(tmp_path):
    needed = needed_files([*REPO, "mmproj-BF16.gguf", "mmproj-F32.gguf"], "BF16", "")
    assert needed == ["mmproj-F16.gguf", *REPO[-2:]]
    (tmp_path / "BF16").mkdir()
    projector, *parts = (write_gguf(tmp_path / name) for name in needed)
    assert find_projector(parts[0]) == projector
    assert Survey.of_path(parts[0]).weight_bytes == sum(
        f.stat().st_size for f in (projector, *parts)
    )


def test_among_several_models_a_projector_belongs_only_to_its_namesake():
    names = ["eye-Q4_0.gguf", "pen-Q4_0.gguf", "mmproj-eye-f16.gguf", "mmproj-F16.gguf"]
    assert [projector_for(name, names) for name in names[:2]] == ["mmproj-eye-f16.gguf", None]
