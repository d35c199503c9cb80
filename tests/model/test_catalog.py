"""The built-in families, and those that users register."""

import json
from pathlib import Path

import jsonschema
import pytest
from xinference_client import RESTfulClient

from tests.cli.commands import complaint, output, xinf
from tests.model.ggufs import write_gguf
from tests.servers import SMOL
from xinf.cluster.registry import Registry
from xinf.cluster.store import Store
from xinf.errors import ConflictError, InvalidRequestError
from xinf.model.catalog import builtin_families, json_schema, parse_families
from xinf.model.files import AUTO, choose_gguf, is_gguf
from xinf.model.resolve import resolve
from xinf.model.spec import HubRepo
from xinf.protocol.management import LaunchRequest

ROOT = Path(__file__).parents[2]
SOURCES = {
    "version 1": {"quantizations": ["4-bit", "none"], "model_id": SMOL},
    "version 2": {"quantization": "none", "model_id": SMOL, "model_uri": None},
    "catalog": {
        "model_src": {
            "modelscope": {"quantizations": ["none"], "model_id": "acme/mirror"},
            "huggingface": {"quantizations": ["none"], "model_id": SMOL},
        }
    },
}


def family(name="house", source=SOURCES["version 2"], **fields):
    return {
        "version": 2,
        "model_name": name,
        "model_description": "Für den Helpdesk",
        "model_lang": ["en"],
        "model_ability": ["generate", "chat"],
        "model_specs": [{"model_format": "pytorch", "model_size_in_billions": "0_135", **source}],
        **fields,
    }


def spec_of(document, **fields):
    [parsed] = parse_families(json.dumps(document))
    return resolve(LaunchRequest(model_name="house", **fields), {"house": parsed})


def test_the_published_schema_is_current_and_every_file_passes_it():
    published = json.loads((ROOT / "docs/family.schema.json").read_text())
    assert published == json.loads(json_schema()), "run `python -m xinf.model.catalog`"
    validator = jsonschema.Draft202012Validator(published)
    paths = list(ROOT.glob("xinf/model/*/families/*.json"))
    assert len(paths) == len(builtin_families()) >= 60
    for path in paths:
        validator.validate(document := json.loads(path.read_text()))
        assert document["model_name"].lower() == path.stem


def test_every_catalog_model_can_be_picked_and_claims_only_what_xinf_does():
    for name, listed in builtin_families().items():
        assert listed.left_out() == set()
        assert getattr(listed, "chat_template", None) is None
        for variant in listed.variants:
            request = LaunchRequest(
                model_name=name,
                model_format=variant.format,
                model_size_in_billions=variant.size,
                quantization=variant.quantization,
                download_hub=variant.hub,
            )
            assert resolve(request, builtin_families()).source.id == variant.id
            if variant.gguf not in (None, AUTO) and not is_gguf(variant.gguf):
                assert choose_gguf([f"model-{variant.gguf}.gguf"], variant.gguf, name)


@pytest.mark.parametrize("shape", SOURCES)
def test_each_of_xinferences_shapes_gives_the_same_model(shape):
    document = family(source=SOURCES[shape], version=1 if shape == "version 1" else 2)
    spec = spec_of(document)
    assert (spec.source, spec.quantization) == (HubRepo(SMOL), "none")


def test_a_family_gives_its_settings_to_a_launch():
    tags = {"reasoning_start_tag": "<r>", "reasoning_end_tag": "</r>"}
    spec = spec_of(family(context_length=512, stop=["END"], tool_parser="qwen", **tags))
    assert (spec.context_length, spec.stop) == (512, ("END",))
    assert (spec.reasoning_tags, spec.tool_parser) == (("<r>", "</r>"), "qwen")
    assert spec_of(family(chat_template="qwen3")).chat_template is None


def test_a_gguf_template_names_the_file_in_a_folder(tmp_path):
    files = [write_gguf(tmp_path / f"{name}-Q8_0.gguf") for name in ("house", "other")]
    source = {
        "model_format": "ggufv2",
        "quantizations": ["Q8_0", "Q4_0"],
        "model_uri": f"file://{tmp_path}",
        "model_file_name_template": "house-{quantization}.gguf",
    }
    assert spec_of(family(source=source)).source == files[0]
    with pytest.raises(InvalidRequestError, match=r"no GGUF file for house-Q4_0\.gguf"):
        spec_of(family(source=source), quantization="Q4_0")


@pytest.mark.parametrize(
    ("document", "fault"),
    [
        ('{\n"version": 2,\n}', "at line 3"),
        ("[]", "from 1 to 1000"),
        ("7", "model: input should be a JSON object"),
        (family(version=3), "model.version"),
        (family(name="../x"), "model.model_name"),
        (family(stop_token_id=[2]), "the nearest is stop_token_ids"),
        (family(reasoning_start_tag="<r>"), "model.reasoning_end_tag"),
        (family(source={"model_id": SMOL}), "model.model_specs[0].quantizations"),
        (family(source={"quantization": "none"}), "model.model_specs[0].model_id"),
        (family(source={"quantization": "..", "model_id": "a/{quantization}"}), "'a/..' is not"),
        (family(source={"model_src": {"hf": {}}}), "model.model_specs[0].model_src.hf"),
        (family(tool_parser="abacus"), "no tool_parser named 'abacus'"),
        ([family("a"), family("b", context_length=0)], "model[1].context_length"),
        ([family("a"), family("A")], "model[1].model_name: A comes twice"),
        ([family("a"), family("Qwen3")], "already named 'Qwen3'"),
        ({"version": 2, "model_name": "e", "language": ["en"]}, "--model-type rerank"),
    ],
)
def test_a_bad_document_is_refused_by_line_or_field_and_changes_nothing(tmp_path, document, fault):
    with Store(tmp_path / "state.db") as store:
        registry = Registry(store)
        with pytest.raises((InvalidRequestError, ConflictError)) as refusal:
            registry.register(document if type(document) is str else json.dumps(document), True)
        assert fault in refusal.value.message
        assert (registry.families, store.read("registrations")) == (builtin_families(), {})


def test_only_families_that_persist_outlive_the_supervisor(tmp_path):
    with Store(tmp_path / "state.db") as store:
        registry = Registry(store)
        registry.register(json.dumps(family("passing")), persist=False)
        for shape, source in SOURCES.items():
            registry.register(json.dumps([family(shape.replace(" ", "-"), source)]), persist=True)
        registry.unregister("passing")
        registry.register(json.dumps(family("passing")), persist=False)
        assert {
            **Registry(store).families,
            "passing": registry.find("passing"),
        } == registry.families
        assert "passing" not in Registry(store).families


def test_xinferences_client_can_copy_a_family(server):
    client = RESTfulClient(server.url)
    with client.session:
        original = client.get_model_registration("LLM", "qwen3")
        client.register_model("LLM", json.dumps(original | {"model_name": "copy"}), persist=False)
        assert {"model_name": "copy", "is_builtin": False} in client.list_model_registrations("LLM")
        assert client.get_model_registration("LLM", "copy") == original | {"model_name": "copy"}
        client.unregister_model("LLM", "copy")
        assert client.list_model_registrations("image") == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_registers_however_it_was_saved(server, tmp_path, encoding):
    text = json.dumps([family(virtualenv={"packages": ["x"]})], indent=2, ensure_ascii=False)
    (file := tmp_path / "house.json").write_text(text, encoding=encoding, newline="\r\n")
    result = xinf("register", "-t", "LLM", "--file", file, "-e", server.url)
    assert result.stdout == "house\n"
    assert "does not use virtualenv" in result.stderr
    saved = server.get("/v1/model_registrations/LLM/house").json()
    assert saved["model_description"] == "Für den Helpdesk"
    assert server.delete("/v1/model_registrations/LLM/house").ok


def test_the_commands_list_and_remove_a_family_and_name_a_files_fault(server, tmp_path):
    output("register", "-f", "-", "--persist", "-e", server.url, stdin=json.dumps(family()))
    rows = [line.split() for line in output("registrations", "-e", server.url).splitlines()]
    assert ["house", "LLM", "registered", "generate,chat", "0.135", "pytorch"] in rows
    output("unregister", "-n", "house", "-e", server.url)
    assert server.get("/v1/model_registrations/LLM/house").status_code == 404

    (file := tmp_path / "old.json").write_bytes('{\n"model_name": "é"}'.encode("cp1252"))
    assert "old.json: line 2 is not UTF-8" in complaint("register", "-f", file, "-e", server.url)
