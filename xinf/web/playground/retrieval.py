"""The tabs for embeddings and for reranking."""

import gradio as gr
import numpy as np

from xinf.client.async_restful import (
    AsyncRESTfulEmbeddingModelHandle,
    AsyncRESTfulRerankModelHandle,
)
from xinf.client.async_transport import AsyncTransport
from xinf.errors import InvalidRequestError
from xinf.web.playground import markup
from xinf.web.playground.form import Result, form

_MAX_TEXTS = 16  # the table has their square
_MAX_DOCUMENTS = 200
_TEXTS = """A puffin dives for fish.
The seabird hunts under water.
Interest rates rose again in March."""
_QUERY = "Where do puffins nest?"
_DOCUMENTS = """Interest rates rose again in March.
A puffin can hold a dozen fish in its beak.
Puffins nest in burrows on grassy sea cliffs."""


def embeddings() -> list[gr.Dropdown]:
    def fields() -> list[gr.Textbox]:
        return [gr.Textbox(_TEXTS, label="Texts", info="One on each line.", lines=8)]

    advice = "See how alike the model finds your texts, and how their vectors begin."
    return form("Embed", fields, _embed, markup.empty("No vectors yet", advice))


def rerank() -> list[gr.Dropdown]:
    def fields() -> list[gr.Textbox]:
        return [
            gr.Textbox(_QUERY, label="Query"),
            gr.Textbox(_DOCUMENTS, label="Documents", info="One on each line.", lines=6),
        ]

    advice = "See which documents answer the query best."
    return form("Rank", fields, _rank, markup.empty("No ranking yet", advice))


async def _embed(api: AsyncTransport, model: str, typed: str) -> Result:
    texts = _lines(typed, "texts", _MAX_TEXTS)
    reply = await AsyncRESTfulEmbeddingModelHandle(model, api).create_embedding(texts)
    vectors = np.array([each["embedding"] for each in reply["data"]])  # of unit length
    numbers = [str(number) for number in range(1, len(texts) + 1)]
    scores = [[markup.score(cosine, cosine) for cosine in row] for row in vectors @ vectors.T]
    starts = [markup.code(", ".join(f"{x:.4f}" for x in row[:4]) + ", …") for row in vectors]
    rows = [[n, text, *row] for n, text, row in zip(numbers, texts, scores, strict=True)]
    tables = [
        markup.table("Cosine similarity", ["#", "Text", *numbers], rows),
        markup.table("Vectors", ["#", "First values"], zip(numbers, starts, strict=True)),
    ]
    tokens = markup.count(reply["usage"]["prompt_tokens"], "token")
    return Result([markup.count(vectors.shape[1], "dimension"), tokens], tables)


async def _rank(api: AsyncTransport, model: str, query: str, typed: str) -> Result:
    documents = _lines(typed, "documents", _MAX_DOCUMENTS)
    reply = await AsyncRESTfulRerankModelHandle(model, api).rerank(documents, query)
    scored = [(documents[each["index"]], each["relevance_score"]) for each in reply["results"]]
    rows = [
        [str(place), document, markup.score(score, score)]
        for place, (document, score) in enumerate(scored, start=1)
    ]
    table = markup.table("Best first", ["#", "Document", "Score"], rows)
    return Result([markup.count(len(documents), "document")], [table])


def _lines(typed: str, what: str, limit: int) -> list[str]:
    lines = [line for line in (typed or "").split("\n") if line.strip()]
    if not 1 <= len(lines) <= limit:
        raise InvalidRequestError(f"Write 1 to {limit} {what}, one on each line, not {len(lines)}.")
    return lines
