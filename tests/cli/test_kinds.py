"""The commands with models that are not plain language models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import complaint, output

RAG = Path(__file__).parents[2] / "examples/rag"
EMBEDDER = {
    "version": 2,
    "model_name": "shell-embedder",
    "dimensions": 384,
    "max_tokens": 256,
    "language": ["en"],
    "model_specs": [{"model_format": "pytorch", "quantization": "none", "model_id": "team/any"}],
}


def types(*command):
    """By the first column."""
    header, *rows = (line.split() for line in output(*command).splitlines())
    return {row[0]: row[header.index("TYPE")] for row in rows}


def test_list_shows_each_models_type(served, encoders):
    assert types("list").items() >= {"smol": "LLM", "mini": "embedding", "marco": "rerank"}.items()


def test_chat_says_how_to_call_a_model_that_cannot_chat(served, encoders):
    assert "is an embedding model" in complaint("chat", "mini", "Hello")
    assert "/v1/rerank" in complaint("generate", "marco", "Hello")


def test_a_launchs_type_must_suit_its_model(served):
    launch = "launch", "all-MiniLM-L6-v2", "--dry-run"
    assert "sentence_transformers" in output(*launch, "-t", "embedding")
    assert "embedding" in complaint(*launch, "--model-type", "audio")


def test_a_family_is_registered_listed_and_removed_under_its_own_type(served):
    assert output("register", "-f", "-", stdin=json.dumps(EMBEDDER)) == "shell-embedder\n"
    try:
        listed = types("registrations")
        assert listed["shell-embedder"] == "embedding"
        assert set(listed.values()) == {"LLM", "embedding", "rerank", "audio"}
        assert set(types("registrations", "-t", "Rerank").values()) == {"rerank"}
    finally:
        output("unregister", "shell-embedder")


def test_the_rag_examples_stack_applies(served, encoders):
    steps = output("apply", RAG / "stack.toml").splitlines()
    assert {f"keep {uid}: done." for uid in ("smol", "mini", "marco")} <= set(steps)


@pytest.mark.parametrize(
    ("question", "source", "fact"),
    [
        ("How many stairs are there in the tower?", "lighthouse.txt", "142"),
        ("When is the final boat home?", "ferry.txt", "9:15"),
    ],
)
def test_the_rag_example_answers_from_the_right_passage(served, encoders, question, source, fact):
    printed = subprocess.check_output([sys.executable, RAG / "ask.py", question], text=True)
    passage, answer = printed.split("\n\n", 1)
    assert passage.startswith(f"From {source}: ")
    assert fact in passage
    assert fact in answer
