"""An embedder and a reranker on a real server, against sentence-transformers itself."""

import base64
import http.client
import json
import os
import random
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer
from xinference_client import RESTfulClient

from tests.encoders import MODELS
from tests.servers import wait_until

MINI, MARCO = (MODELS[uid]["model_name"] for uid in ("mini", "marco"))
FAMILY = {
    "version": 2,
    "model_name": "house-embedder",
    "dimensions": 384,
    "max_tokens": 256,
    "language": ["en"],
    "model_specs": [{"model_format": "pytorch", "quantization": "none", "model_id": MINI}],
}
WORDS = "Berlin is a city of unbelievably many people; naïve cats 猫 eat fish 🐟 in 2024".split()
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Cats eat fish.", "Berlin has 3.5 million inhabitants.", "Berlin has many museums."]


def text(chance, most=40):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


@pytest.fixture
def house_family(server):
    assert server.post("/v1/model_registrations/embedding", {"model": json.dumps(FAMILY)}).ok
    yield FAMILY["model_name"]
    assert server.delete(f"/v1/model_registrations/embedding/{FAMILY['model_name']}").ok


@pytest.fixture(scope="module")
def stock():
    return SentenceTransformer(MINI, device="cpu")


@pytest.fixture(scope="module")
def stock_scores():
    model = CrossEncoder(MARCO, device="cpu")
    return lambda query, documents: model.predict(
        [(query, document) for document in documents], activation_fn=torch.nn.Sigmoid()
    )


def embed(server, texts, **fields):
    return server.post("/v1/embeddings", {"model": "mini", "input": texts, **fields})


def vectors(reply):
    assert reply.ok, reply.text
    return [row["embedding"] for row in reply.json()["data"]]


def rerank(server, path="/v1/rerank", **fields):
    return server.post(path, {"model": "marco", "query": QUERY, "documents": DOCUMENTS, **fields})


def scores(reply):
    assert reply.ok, reply.text
    results = sorted(reply.json()["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


def test_concurrent_requests_get_their_own_vectors_and_usage(encoders, stock):
    chance = random.Random(0)
    requests = [[text(chance) for _ in range(chance.randint(1, 4))] for _ in range(32)]
    with encoders.openai() as client, ThreadPoolExecutor(32) as pool:
        replies = list(
            pool.map(lambda t: client.embeddings.create(model="mini", input=t), requests)
        )
    for texts, reply in zip(requests, replies, strict=True):
        close([row.embedding for row in reply.data], stock.encode(texts))
        assert [row.index for row in reply.data] == list(range(len(texts)))
        assert reply.usage.prompt_tokens == sum(map(len, stock.tokenizer(texts).input_ids))


def test_concurrent_requests_get_the_scores_for_their_own_queries(encoders, stock_scores):
    chance = random.Random(1)
    requests = [(text(chance, 8), [text(chance) for _ in range(3)]) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda r: rerank(encoders, query=r[0], documents=r[1]), requests))
    for request, reply in zip(requests, replies, strict=True):
        close(scores(reply), stock_scores(*request))


def test_base64_is_little_endian_float32_and_dimensions_are_renormalised(encoders, stock):
    [encoded] = vectors(embed(encoders, QUERY, encoding_format="base64", dimensions=32))
    expected = stock.encode(QUERY, truncate_dim=32, normalize_embeddings=True)
    close(struct.unpack("<32f", base64.b64decode(encoded)), expected)


def test_a_long_input_is_refused_with_the_counts_or_cut_as_asked(encoders, stock):
    long = " ".join(WORDS * 30)
    count = len(stock.tokenizer(long, verbose=False).input_ids)
    error = embed(encoders, ["short", long]).json()["error"]
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    assert f"has {count} tokens, and the model's limit is 256" in error["message"]
    assert "has over " in embed(encoders, long * 500).json()["detail"]
    assert embed(encoders, "word " * 254).json()["usage"]["total_tokens"] == 256
    assert embed(encoders, "word " * 255).status_code == 400

    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        close(vectors(embed(encoders, [long, long * 500], **asked)), [stock.encode(long)] * 2)
    cut = embed(encoders, "one two three four", truncate_prompt_tokens=4)
    close(vectors(cut), [stock.encode("one two")])


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": ""}, "input[0]", "at least 1"),
        ({"input": []}, "input", "at least 1"),
        ({"input": ["a"] * 2049}, "input", "at most 2048"),
        ({"input": [9906, 1917]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
        ({"dimensions": 385}, "dimensions", "have 384"),
        ({"prompt_name": "poem"}, "prompt_name", "Choose from"),
        ({"truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "from 3 to 256"),
        ({"return_sparse": True}, "return_sparse", "not supported"),
        ({"model": "marco"}, "model", "/v1/rerank"),
    ],
)
def test_a_bad_embedding_request_names_its_field(encoders, fields, param, words):
    reply = embed(encoders, "text", **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["detail"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": []}, "documents"),
        ({"documents": ["a", {"image": "b"}]}, "documents[1]"),
        ({"query": ""}, "query"),
        ({"query": "word " * 600}, "query"),
        ({"top_n": 0}, "top_n"),
        ({"kwargs": "[]"}, "kwargs"),
        ({"kwargs": '{"colour": 1}'}, "colour"),
        ({"model": "mini"}, "model"),
    ],
)
def test_a_bad_rerank_request_names_its_field(encoders, fields, param):
    reply = rerank(encoders, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_the_routes_of_language_models_name_the_right_one(encoders):
    for path in ("/v1/completions", "/tokenize"):
        reply = encoders.post(path, {"model": "mini", "prompt": "Hi"})
        assert reply.status_code == 400
        assert "Call it at /v1/embeddings" in reply.json()["detail"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_results_come_best_first_and_top_n_cuts_them(encoders, path):
    for top_n, order in ((None, [1, 2, 0]), (9, [1, 2, 0]), (1, [1])):
        results = rerank(encoders, path, top_n=top_n).json()["results"]
        assert [result["index"] for result in results] == order
        assert all(0 <= result["relevance_score"] <= 1 for result in results)


def test_objects_are_ranked_by_their_fields_and_returned_whole(encoders, stock_scores):
    documents = [{"title": "Berlin", "text": DOCUMENTS[1], "id": 7}]
    reply = rerank(encoders, documents=documents, return_documents=True)
    assert reply.json()["results"][0]["document"] == documents[0]
    close(scores(reply), stock_scores(QUERY, [DOCUMENTS[1]]))
    reply = rerank(encoders, documents=documents, rank_fields=["title", "text"])
    close(scores(reply), stock_scores(QUERY, [f"title: Berlin\ntext: {DOCUMENTS[1]}"]))


def test_ragflows_flags_in_strings_are_read(encoders):
    for flag, document in (("true", {"text": DOCUMENTS[1]}), ("false", None)):
        reply = rerank(encoders, return_documents=flag, return_len="true")
        assert reply.json()["results"][0]["document"] == document


def test_each_long_document_is_cut_or_scored_by_its_best_chunk(encoders, stock_scores):
    filler = "fish " * 502  # what fits beside the query
    documents = [f"{DOCUMENTS[1]} {filler * 200}", filler + DOCUMENTS[1], ""]
    close(scores(rerank(encoders, documents=documents)), stock_scores(QUERY, documents))
    chunked = rerank(encoders, documents=documents[1:2], max_chunks_per_doc=2)
    close(scores(chunked), stock_scores(QUERY, [DOCUMENTS[1]]))
    cut = rerank(encoders, "/v2/rerank", documents=[DOCUMENTS[1]], max_tokens_per_doc=5)
    close(scores(cut), stock_scores(QUERY, ["Berlin has 3.5"]))


def test_xinferences_client_and_langchain_work(encoders, stock):
    client = RESTfulClient(encoders.url)
    with client.session:
        described = client.describe_model("mini")
        embedder, reranker = client.get_model("mini"), client.get_model("marco")
        with embedder.session, reranker.session:
            embedded = embedder.create_embedding(DOCUMENTS)
            ranked = reranker.rerank(DOCUMENTS, QUERY, 1, return_documents=True, return_len=True)
        cached = {each["model_name"] for each in client.list_cached_models()}
    assert (described["dimensions"], described["max_tokens"]) == (384, 256)
    assert described["model_ability"] == ["embed"]
    assert {"all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"} <= cached
    close([row["embedding"] for row in embedded["data"]], stock.encode(DOCUMENTS))
    assert [result["document"] for result in ranked["results"]] == [{"text": DOCUMENTS[1]}]
    assert ranked["meta"]["tokens"]["input_tokens"] > 30

    langchain = OpenAIEmbeddings(
        model="mini", base_url=f"{encoders.url}/v1", api_key="x", check_embedding_ctx_length=False
    )
    close(langchain.embed_documents(DOCUMENTS), stock.encode(DOCUMENTS))


def test_a_large_request_lets_small_ones_by_and_stops_when_its_client_leaves(encoders):
    def stats():
        return encoders.get("/v1/models/mini/stats").json()

    before = stats()
    connection = http.client.HTTPConnection("127.0.0.1", encoders.port)
    body = json.dumps({"model": "mini", "input": ["word " * 250] * 2048})
    connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
    wait_until(lambda: stats()["steps"] > before["steps"], "it has begun")
    assert embed(encoders, "small").ok
    connection.close()
    wait_until(lambda: stats()["running"] + stats()["waiting"] == 0, "it has stopped")
    assert 252 < stats()["prompt_tokens"] - before["prompt_tokens"] < 252 * 1024
    counted = 'xinf_requests_total{model="mini",reason="abort"} 1.0'
    wait_until(lambda: counted in encoders.get("/metrics").text, "the abort is counted")


def test_a_wrong_type_is_refused_with_the_right_one(encoders):
    reply = encoders.post("/v1/models", {"model_name": MINI, "model_type": "rerank"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model_type")
    assert "Give embedding, not rerank" in reply.json()["detail"]


@pytest.mark.slow
def test_an_embedder_sleeps_and_a_request_outlives_the_replica_that_woke_for_it(
    server, house_family, stock
):
    def described():
        return server.get("/v1/models/nap").json()

    server.launch(house_family, model_uid="nap", idle_timeout=0.5, truncate=True)
    assert (described()["max_tokens"], described()["language"]) == (256, ["en"])
    wait_until(lambda: described()["state"] == "sleeping", "it sleeps")
    long = "word " * 300
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embed, server, [long] * 48, model="nap")
        wait_until(lambda: server.get("/v1/models/nap/stats").json().get("running"), "it works")
        [replica] = (each for each in described()["replicas"] if each["stage"] == "ready")
        os.kill(replica["pid"], signal.SIGKILL)
        close(vectors(reply.result()), [stock.encode(long)] * 48)
    assert described()["restarts"] == 1
    assert server.delete("/v1/models/nap").ok
