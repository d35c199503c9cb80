"""The tabs, and which models each of them offers."""

from typing import Any

import gradio as gr

from xinf.errors import XinfError
from xinf.web.playground import markup, retrieval, transcription
from xinf.web.playground.chat import Chat
from xinf.web.playground.connection import connect, list_models
from xinf.web.playground.events import listen
from xinf.web.playground.tab import Kind, Tab

_LLM = Kind("LLM", "language model", "SmolLM2")
_EMBEDDER = Kind("embedding", "embedding model", "all-MiniLM-L6-v2")
_RERANKER = Kind("rerank", "reranker", "ms-marco-MiniLM-L6-v2")
_AUDIO = Kind("audio", "speech model", "whisper-tiny")


def lay_out(blocks: gr.Blocks) -> None:
    alone = markup.empty("Start a conversation", "Replies come with their speed.")
    paired = markup.empty("Ask two at once", "Both get the same message and settings.")

    lost = gr.HTML(visible=False)
    with gr.Tabs() as bar:
        tabs = [
            Tab("Chat", _LLM, lambda: Chat(["Model"], alone).pickers),
            Tab("Compare", _LLM, lambda: Chat(["Model A", "Model B"], paired).pickers),
            Tab("Embeddings", _EMBEDDER, retrieval.embeddings),
            Tab("Rerank", _RERANKER, retrieval.rerank),
            Tab("Transcription", _AUDIO, transcription.transcription),
        ]

    pickers = [picker for tab in tabs for picker in tab.pickers]

    async def offer_models(visit: gr.Request, *chosen: str | None) -> dict[Any, Any]:
        # The address names a model for as long as none has been chosen.
        wanted = None if any(chosen) else visit.query_params.get("model")
        try:
            async with connect(visit) as api:
                models = await list_models(api)
        except XinfError as error:
            return {lost: gr.update(value=markup.problem(error.message), visible=True)}
        updates: dict[Any, Any] = {lost: gr.update(visible=False)}
        choices = dict(zip(pickers, chosen, strict=True))
        for tab in tabs:
            updates |= tab.offer(models, choices, wanted)
        if homes := [t for m in models if m["id"] == wanted for t in tabs if t.takes(m)]:
            updates[bar] = gr.update(selected=homes[0].title)
        elif wanted:
            notice = markup.problem(f"No model named {wanted!r:.200} is running.")
            updates[lost] = gr.update(value=notice, visible=True)
        return updates

    outputs = [lost, bar, *(output for tab in tabs for output in tab.outputs)]
    listen([blocks.load, *(tab.block.select for tab in tabs)], offer_models, pickers, outputs)
