import os
from dataclasses import replace

from xinf.model.fingerprint import adapter_mark, fingerprint
from xinf.model.spec import HubRepo, ModelSpec


def save(file, moment):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"as long as any other")
    os.utime(file, (moment, moment))
    return file.parent


def of_folder(folder, **options):
    return fingerprint(ModelSpec(folder.name, folder), folder, "Transformers", options)


def test_folders_of_one_name_differ_by_their_weights(tmp_path):
    first = save(tmp_path / "a" / "final" / "model.safetensors", 1)
    second = save(tmp_path / "b" / "final" / "model.safetensors", 2)
    before = of_folder(first)
    assert before != of_folder(second)
    save(first / "results.jsonl", 3)
    assert of_folder(first) == before
    save(first / "model.safetensors", 3)
    assert of_folder(first) != before


def test_what_changes_answers_counts_and_what_changes_capacity_does_not(tmp_path):
    model = save(tmp_path / "model" / "model.safetensors", 1)
    assert of_folder(model, max_num_seqs=2) == of_folder(model)
    assert of_folder(model, torch_dtype="bfloat16") != of_folder(model)
    thinking = replace(ModelSpec("model", model), enable_thinking=True)
    assert fingerprint(thinking, model, "Transformers", {}) != of_folder(model)


def test_an_adapters_mark_follows_its_weights_and_leaves_the_model_alone(tmp_path):
    model = save(tmp_path / "model" / "model.safetensors", 1)
    adapter = str(save(tmp_path / "lora" / "adapter_model.safetensors", 1))
    before = adapter_mark(adapter)
    assert adapter_mark(adapter) == before
    save(tmp_path / "lora" / "adapter_model.safetensors", 2)
    assert adapter_mark(adapter) != before
    assert of_folder(model, adapters={"a": adapter}) == of_folder(model)


def test_a_hubs_model_goes_by_its_commit_on_any_host(tmp_path):
    def on(host, commit):
        folder = tmp_path / host / "models--a--b" / "snapshots" / commit
        return fingerprint(ModelSpec("a/b", HubRepo("a/b")), folder, "Transformers", {})

    assert on("one", "abc") == on("two", "abc") != on("one", "def")
