"""How a model's files and a family's JSON show their kind, and embedders of other shapes."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

from xinf.cluster.registry import Registry
from xinf.cluster.store import Store
from xinf.errors import InvalidRequestError, LaunchError, NotFoundError
from xinf.model import cache
from xinf.model.embedding.backend import EncoderOptions
from xinf.model.embedding.embedder import Embedder
from xinf.model.embedding.task import Embedding
from xinf.model.files import needed_files
from xinf.model.kinds import kinds_of
from xinf.model.rerank.reranker import Reranker
from xinf.model.rerank.task import Rerank
from xinf.model.resolve import resolve
from xinf.model.spec import HubRepo
from xinf.model.survey import Survey
from xinf.protocol.management import LaunchRequest

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY |= {"intermediate_size": 32, "max_position_embeddings": 66}
TEXTS = ("Where is the river?", "A long bridge crosses the river near the old mill.", "猫")
SPECS = [{"model_format": "pytorch", "model_id": "acme/house"}]
FAMILIES = {
    "embedding": {"dimensions": 8, "max_tokens": 64, "language": ["en"], "model_specs": SPECS},
    "rerank": {"type": "normal", "language": ["en"], "model_specs": SPECS},
    "audio": {"model_family": "whisper", "multilingual": True, "model_id": "acme/house"},
}


def save_tiny(folder, network, **config):
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    settings = network.config_class(vocab_size=len(tokenizer), pad_token_id=0, **TINY, **config)
    torch.manual_seed(0)
    network(settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.inference_mode()
def run(model, task):
    job = model.prepare(task)
    while job.result is None:
        model.step([job])
    return job.result


@pytest.mark.parametrize(
    ("model_type", "head", "saved_as", "kind"),
    [
        ("llama", "LlamaForCausalLM", None, "LLM"),
        ("idefics3", "Idefics3ForConditionalGeneration", None, "LLM"),
        ("chatglm", "ChatGLMModel", None, "LLM"),
        ("whisper", "WhisperForConditionalGeneration", None, "audio"),
        ("bert", "BertModel", None, "embedding"),
        ("qwen3", "Qwen3ForCausalLM", "SentenceTransformer", "embedding"),
        ("qwen3", "Qwen3ForCausalLM", "CrossEncoder", "rerank"),
        ("xlm-roberta", "XLMRobertaForSequenceClassification", None, "rerank"),
    ],
)
def test_the_files_show_the_kind(model_type, head, saved_as, kind):
    assert kinds_of({"model_type": model_type, "architectures": [head]}, saved_as)[0] == kind


@pytest.mark.parametrize("saved_as", ["SparseEncoder", "MultiVectorEncoder", "ColBERT"])
def test_a_sparse_or_late_interaction_model_is_not_taken_for_a_dense_one(saved_as):
    with pytest.raises(LaunchError, match=f"saved as a {saved_as}"):
        kinds_of({"model_type": "bert", "architectures": ["BertModel"]}, saved_as)


def test_a_download_has_the_stages_and_no_other_runtimes_copy():
    needed = ["config.json", "modules.json", "1_Pooling/config.json", "2_Dense/config.json"]
    needed += ["2_Dense/model.safetensors", "model.safetensors"]
    others = ["2_Dense/pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "tf_model.h5"]
    assert needed_files([*others, *needed, "openvino/openvino_model.bin"], None, "") == needed


def test_an_embedder_that_was_cached_without_its_pooling_is_not_complete(tmp_path, monkeypatch):
    monkeypatch.setenv("XINF_HOME", str(tmp_path))
    repo = HubRepo("acme/house", hub="modelscope")
    folder = save_tiny(cache.snapshot_folder(repo), transformers.BertModel)
    assert cache.find_cached(repo) is None
    cache.note_no_modules(folder)
    assert cache.find_cached(repo) == folder
    SentenceTransformer(str(folder), local_files_only=True).save(
        str(folder), create_model_card=False
    )
    assert cache.find_cached(repo) == folder
    shutil.rmtree(folder / "1_Pooling")
    assert cache.find_cached(repo) is None


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_registers_under_its_type_and_can_be_copied(tmp_path, kind):
    document = json.dumps({"version": 2, "model_name": "house", **FAMILIES[kind]})
    with Store(tmp_path / "state.db") as store:
        with pytest.raises(InvalidRequestError, match=f"--model-type {kind}"):
            Registry(store).register(document, True, "LLM")
        Registry(store).register(document, True, kind)
        registry = Registry(store)
        copy = registry.find("house", kind).describe() | {"model_name": "copy"}
        registry.register(json.dumps(copy), False, kind)
    assert registry.find("copy", kind).describe() == copy
    with pytest.raises(NotFoundError, match=f"has the type {kind}"):
        registry.find("house", "LLM")
    spec = resolve(LaunchRequest(model_name="house"), registry.families)
    assert (spec.kind, spec.source) == (kind, HubRepo("acme/house"))
    with pytest.raises(InvalidRequestError, match=f"Give {kind}, not LLM"):
        resolve(LaunchRequest(model_name="house", model_type="llm"), registry.families)


@pytest.mark.parametrize(
    ("network", "config", "pooling"),
    [
        (transformers.XLMRobertaModel, {}, {"pooling_mode": "cls"}),
        (transformers.BertModel, {}, {"pooling_mode": "mean", "include_prompt": False}),
        (transformers.Qwen3Model, {"num_key_value_heads": 2}, {"pooling_mode": "lasttoken"}),
    ],
)
def test_a_model_keeps_its_own_pooling_stages_and_prompts(tmp_path, network, config, pooling):
    stages = [Transformer(str(save_tiny(tmp_path / "bare", network, **config)))]
    stages += [Pooling(32, **pooling), Dense(32, 16)]
    prompts = {"query": "question: ", "document": "text: ", "topic": "about: "}
    stock = SentenceTransformer(modules=stages, prompts=prompts, default_prompt_name="topic")
    stock.save(str(folder := tmp_path / "saved"), create_model_card=False)
    assert Survey.of_path(folder).kinds[0] == "embedding"

    model = Embedder(folder, EncoderOptions(), "cpu")
    assert model.info.dimensions == 16
    for asked, expected in (
        ({"normalize": False}, stock.encode(TEXTS)),
        ({"role": "query"}, stock.encode_query(TEXTS, normalize_embeddings=True)),
        ({"prompt_name": "document"}, stock.encode_document(TEXTS, normalize_embeddings=True)),
    ):
        rows = [np.frombuffer(row, "<f4") for row in run(model, Embedding(TEXTS, **asked)).rows]
        np.testing.assert_allclose(rows, expected, atol=1e-5)

    longest = "word " * (model.info.context_length - 4)  # with the prompt and the special tokens
    assert run(model, Embedding((longest,))).prompt_tokens == model.info.context_length
    with pytest.raises(InvalidRequestError, match="has positions for"):
        Embedder(folder, EncoderOptions(context_length=67), "cpu")


def test_a_reranker_with_its_own_sigmoid_gets_no_second_and_a_classifier_is_refused(tmp_path):
    network = transformers.XLMRobertaForSequenceClassification
    folder = save_tiny(tmp_path / "one", network, num_labels=1, initializer_range=0.5)
    expected = CrossEncoder(str(folder), local_files_only=True).predict([("Hi", t) for t in TEXTS])
    scores = run(Reranker(folder, EncoderOptions(), "cpu"), Rerank("Hi", TEXTS))
    np.testing.assert_allclose(scores.values, expected, atol=1e-5)
    with pytest.raises(LaunchError, match="classifier with 3 labels"):
        Reranker(save_tiny(tmp_path / "three", network, num_labels=3), EncoderOptions(), "cpu")


def test_a_missing_tensor_is_refused_unless_it_is_never_used(tmp_path):
    folder = save_tiny(tmp_path, transformers.BertForMaskedLM)  # which has no pooler
    assert Embedder(folder, EncoderOptions(), "cpu").info.dimensions == 32
    with pytest.raises(LaunchError, match=r"lacks 4 .* such as bert\.pooler"):
        Reranker(folder, EncoderOptions(), "cpu")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"self.query.weight", b"self.other.weight"))
    with pytest.raises(LaunchError, match=r"lacks 1 .* such as \S+self\.query\.weight"):
        Embedder(folder, EncoderOptions(), "cpu")
