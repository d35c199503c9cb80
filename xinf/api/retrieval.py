"""Embeddings and reranking."""

import asyncio
import base64
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from xinf.api.access import Access, allow
from xinf.api.answers import answer
from xinf.api.routing import GuardedRoute
from xinf.model.embedding.task import Embedding, Role, Truncation, Vectors
from xinf.model.rerank.task import Rerank
from xinf.protocol.retrieval import EmbeddingRequest, RerankRequest

router = APIRouter(route_class=GuardedRoute)

_ROWS_AT_ONCE = 16  # written as JSON before other requests get the event loop again


@router.post("/v1/embeddings")
@allow(Access.INFERENCE)
async def create_embeddings(body: EmbeddingRequest, request: Request) -> Response:
    role: Role = "query" if body.input_type in ("query", "search_query") else "document"
    task = Embedding(
        tuple(body.input),
        body.prompt_name,
        role if body.input_type else None,
        body.dimensions,
        body.normalize_embeddings,
        _truncation(body),
    )
    vectors = await answer(request, body.model, task, body.request_id)
    return Response(await _write_vectors(body, vectors), media_type="application/json")


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@allow(Access.INFERENCE)
async def rerank(body: RerankRequest, request: Request) -> Response:
    task = Rerank(
        body.query, body.texts, body.max_tokens_per_doc, body.max_chunks_per_doc, _truncation(body)
    )
    scores = await answer(request, body.model, task, body.request_id)
    best_first = sorted(enumerate(scores.values), key=lambda pair: -pair[1])
    results = [
        {"index": index, "relevance_score": score, "document": _document(body, index)}
        for index, score in best_first[: body.top_n]
    ]
    tokens = {"input_tokens": scores.prompt_tokens, "output_tokens": 0}
    reply = {
        "id": task.id,
        "model": body.model,
        "results": results,
        "usage": _usage(scores.prompt_tokens),  # Jina's
        "meta": {"api_version": None, "billed_units": None, "tokens": tokens, "warnings": None},
    }
    return Response(to_json(reply, inf_nan_mode="null"), media_type="application/json")


def _truncation(body: EmbeddingRequest | RerankRequest) -> Truncation:
    if (count := body.truncate_prompt_tokens) is None:
        return Truncation(body.truncate)
    return Truncation(True, count if count > 0 else None)


async def _write_vectors(body: EmbeddingRequest, vectors: Vectors) -> bytes:
    """Row by row, since a reply can hold millions of numbers."""
    rows = []
    for index, row in enumerate(vectors.rows):
        if index and not index % _ROWS_AT_ONCE:
            await asyncio.sleep(0)
        is_base64 = body.encoding_format == "base64"
        values = base64.b64encode(row) if is_base64 else np.frombuffer(row, "<f4").tolist()
        rows.append(to_json({"object": "embedding", "index": index, "embedding": values}))
    fields = to_json(body.model), b",".join(rows), to_json(_usage(vectors.prompt_tokens))
    return b'{"object":"list","model":%b,"data":[%b],"usage":%b}' % fields


def _document(body: RerankRequest, index: int) -> Any:
    if not body.return_documents:
        return None
    document = body.documents[index]
    return {"text": document} if isinstance(document, str) else document


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
