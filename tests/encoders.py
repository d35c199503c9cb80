"""An embedder and a reranker on the session's server, for the test packages that import them."""

import pytest

from xinf import RESTfulClient

MODELS = {
    "mini": {"model_name": "sentence-transformers/all-MiniLM-L6-v2"},
    "marco": {"model_name": "cross-encoder/ms-marco-MiniLM-L6-v2"},
}


@pytest.fixture(scope="session")
def encoders(server):
    """Each import of a fixture runs it again, and a stack launches only what is missing."""
    with RESTfulClient(server.url) as client:
        failures = [step for step in client.apply_stack(MODELS) if step["outcome"] == "failed"]
    assert failures == []
    return server
