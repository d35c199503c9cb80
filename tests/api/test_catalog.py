"""The routes that the console reads: the catalog in brief, engines, counters and the caller."""

import json

from tests.servers import SMOL

EMBEDDER = {
    "version": 2,
    "model_name": "my-embedder",
    "dimensions": 384,
    "max_tokens": 256,
    "language": ["en"],
    "model_specs": [{"model_format": "pytorch", "model_id": "acme/embedder"}],
}


def catalog(server):
    return {each["model_name"]: each for each in server.get("/v1/catalog").json()}


def test_the_catalog_sums_up_the_families_of_every_type(server):
    families = catalog(server)
    types = {each["model_type"] for each in families.values()}
    assert types == {"LLM", "embedding", "rerank", "audio"}
    smol = families["smollm2-instruct"]
    assert smol["sizes_in_billions"] == [0.135, 0.36, 1.7]
    assert (smol["formats"], smol["is_builtin"]) == (["pytorch"], True)


def test_a_family_is_typed_by_its_fields_and_a_dry_run_adds_nothing(server):
    body = {"model": json.dumps(EMBEDDER), "persist": False}
    checked = server.post("/v1/catalog?dry_run=true", body).json()
    assert [each["model_type"] for each in checked["families"]] == ["embedding"]
    assert "my-embedder" not in catalog(server)

    assert server.post("/v1/catalog", body).json() == checked
    assert not catalog(server)["my-embedder"]["is_builtin"]
    assert server.post("/v1/catalog?dry_run=true", body).status_code == 409
    assert server.delete("/v1/model_registrations/embedding/my-embedder").ok


def test_each_engine_says_why_it_cannot_run_a_variant_or_a_planned_launch(server):
    of_family = server.get("/v1/catalog/smollm2-instruct/engines").json()
    body = {"model_name": SMOL, "context_length": 512}
    of_plan = server.post("/v1/models?dry_run=true", body).json()["engines"]
    for offers in (of_family, of_plan):
        problems = {each["model_engine"]: each["problem"] for each in offers}
        assert problems["Transformers"] is None
        assert "GGUF" in problems["llama.cpp"]
    assert server.get("/v1/catalog/nothing/engines").status_code == 404


def test_the_counters_of_a_replica_grow_by_a_replys_usage(smol):
    def generated():
        [own] = (each for each in smol.get("/v1/stats").json() if each["model_uid"] == "smol")
        return own["stats"]["generated_tokens"]

    before = generated()
    body = {"model": "smol", "prompt": "1, 2, 3,", "max_tokens": 5, "temperature": 0}
    usage = smol.post("/v1/completions", body).json()["usage"]
    assert generated() - before == usage["completion_tokens"] == 5


def test_with_no_keys_the_caller_is_an_admin_with_no_name(server):
    assert server.get("/v1/whoami").json() == {"name": None, "role": "admin"}
