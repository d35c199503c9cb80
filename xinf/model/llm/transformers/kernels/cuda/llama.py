"""A Llama-like model with one kernel between matrix products, where stock modules launch many."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from xinf.model.llm.transformers.kernels.cuda import rowwise
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Pages, Readout, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels
from xinf.model.llm.transformers.row_edits import edited_rows
from xinf.model.llm.transformers.vision.rows import ImageRows


class FusedLlama:
    """It calls the stock projections, so adapters apply as they do there."""

    def __init__(
        self, model: Any, kernels: Kernels, pages: Mapping[int, Pages], windows: list[int | None]
    ) -> None:
        self._model, self._kernels, self._pages, self._windows = model, kernels, pages, windows
        self._decoder, self._head = model.get_decoder(), model.get_output_embeddings()
        if (activation := self._decoder.config.hidden_act) != "silu":
            raise ValueError(f"the activation is {activation}, not silu")

    def __call__(self, batch: PackedBatch) -> Readout:
        decoder = self._decoder
        with edited_rows(self._model, batch):
            hidden = decoder.embed_tokens(batch.tokens)
            ImageRows(batch.chunks, batch.device).overwrite("inputs_embeds", hidden)
            if batch.incoming is not None:
                hidden.copy_(batch.incoming)
            cos, sin = (
                x[0].contiguous() for x in decoder.rotary_emb(hidden, batch.positions[None])
            )
            addend = None
            for index in self._pages:
                layer, mlp = decoder.layers[index], decoder.layers[index].mlp
                x = rowwise.add_and_norm(hidden, addend, layer.input_layernorm)
                addend = self._attend(layer.self_attn, index, x, cos, sin, batch)
                x = rowwise.add_and_norm(hidden, addend, layer.post_attention_layernorm)
                addend = mlp.down_proj(rowwise.silu_gate(mlp.gate_proj(x), mlp.up_proj(x)))
            output = decoder.norm((hidden + addend)[batch.logit_rows])
            return Readout(self._head(output), output)

    def _attend(
        self, attn: Any, index: int, x: Tensor, cos: Tensor, sin: Tensor, batch: PackedBatch
    ) -> Any:
        queries, keys, values = (
            project(x).unflatten(1, (-1, attn.head_dim))
            for project in (attn.q_proj, attn.k_proj, attn.v_proj)
        )
        rowwise.rotate(queries, cos, sin, getattr(attn, "q_norm", None))
        rowwise.rotate(keys, cos, sin, getattr(attn, "k_norm", None))
        pages, scoring = self._pages[index], Scoring(attn.scaling, self._windows[index])
        self._kernels.store(pages, keys, values, batch)
        return attn.o_proj(self._kernels.attend(queries, pages, batch, scoring).flatten(1))
