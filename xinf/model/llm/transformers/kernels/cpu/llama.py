"""All the layers of a Llama-like model as one program, on the stock modules' own weights."""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from xinf.model.llm.transformers.kernels.cpu import attention, int8
from xinf.model.llm.transformers.kernels.cpu.linear import linear
from xinf.model.llm.transformers.kernels.cpu.lora import AddLora, Sites
from xinf.model.llm.transformers.kernels.cpu.program import Operation, Program, matrix
from xinf.model.llm.transformers.kernels.cpu.rowwise import RmsNorm, Rotate, SiluGate
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Pages, Readout, Scoring
from xinf.model.llm.transformers.row_edits import edited_rows
from xinf.model.llm.transformers.vision.rows import ImageRows


class FusedLlama:
    def __init__(
        self, model: Any, pages: Mapping[int, Pages], windows: list[int | None], max_rows: int
    ) -> None:
        self._model, self._pages, self._windows = model, pages, windows
        self._decoder, self._head = model.get_decoder(), model.get_output_embeddings()
        if (activation := self._decoder.config.hidden_act) != "silu":
            raise ValueError(f"the activation is {activation}, not silu")
        first = min(pages)  # a stage has only some of the layers
        attn, mlp = self._decoder.layers[first].self_attn, self._decoder.layers[first].mlp
        self._head_width = attn.head_dim

        def buffers(width: int) -> Tensor:
            # Rows a power of two apart would evict each other from the L1 cache.
            return torch.empty(2, max_rows, width + 16)[..., :width]

        self._hidden, self._normed = buffers(attn.q_proj.in_features)
        self._queries, self._attended = buffers(attn.q_proj.out_features)
        self._keys, self._values = buffers(attn.k_proj.out_features)
        self._gate, self._up = buffers(mlp.up_proj.out_features)
        self._cos, self._sin = buffers(attn.head_dim)
        heads, threads = self._heads(self._queries), torch.get_num_threads()
        self._scratch = attention.scratch_for(pages[first], heads, threads)
        self._narrowed = cache(int8.buffer_for)  # untouched unless the weights are int8
        self._program = self._build(None)
        self._sites = Sites()

    def __call__(self, batch: PackedBatch) -> Readout:
        rows, embed = batch.num_rows, self._decoder.embed_tokens
        described = attention.describe(batch, min(torch.get_num_threads(), len(self._scratch)))
        with edited_rows(self._model, batch, only=(embed, self._head)):
            embedded = embed(batch.tokens) if batch.incoming is None else batch.incoming
            self._hidden[:rows] = embedded
            ImageRows(batch.chunks, batch.device).overwrite("inputs_embeds", self._hidden)
            cos, sin = self._decoder.rotary_emb(embedded, batch.positions[None])
            self._cos[:rows], self._sin[:rows] = cos[0], sin[0]
            if any(chunk.adapter for chunk in batch.chunks):
                self._adapted.run(described._replace(adapters=self._sites.tables(batch.chunks)))
            else:
                self._program.run(described)
            hidden = self._decoder.norm(self._hidden[batch.logit_rows])
            return Readout(self._head(hidden), hidden)

    @cached_property
    def _adapted(self) -> Program:
        """It has more stages, which batches without an adapter need not wait for."""
        return self._build(self._sites)

    def _build(self, sites: Sites | None) -> Program:
        return Program(
            *(
                stage
                for index, layer in enumerate(self._decoder.layers)
                if index in self._pages
                for stage in self._stages(layer, self._pages[index], self._windows[index], sites)
            )
        )

    def _stages(
        self, layer: Any, pages: Pages, window: int | None, sites: Sites | None
    ) -> Iterator[list[Operation]]:
        attn, mlp = layer.self_attn, layer.mlp
        hidden, normed, attended = self._hidden, self._normed, self._attended
        queries, keys, values = self._queries, self._keys, self._values

        def project(x: Tensor, outputs: dict[Any, Tensor]) -> Iterator[list[Operation]]:
            """Into each layer's output. The hidden state is added to, and others are replaced."""
            layers = outputs.items()
            narrowing, inputs = next(iter(outputs)).weight.inputs_from(x, self._narrowed(*x.shape))
            yield narrowing
            yield [
                linear(inputs, m.weight.panels, m.weight.scales, m.bias, out, add=out is hidden)
                for m, out in layers
            ]
            if sites is not None:
                yield [
                    AddLora(matrix(x), matrix(out), x.shape[1], out.shape[1], sites.add(module))
                    for module, out in layers
                ]

        yield [_norm(layer.input_layernorm, hidden, normed)]
        yield from project(normed, {attn.q_proj: queries, attn.k_proj: keys, attn.v_proj: values})
        if hasattr(attn, "q_norm"):
            yield [_norm(attn.q_norm, queries, queries), _norm(attn.k_norm, keys, keys)]
        yield [self._rotate(queries), self._rotate(keys)]
        yield [attention.store(pages, keys, values)]
        scoring = Scoring(attn.scaling, window)
        yield [attention.attend(queries, pages, scoring, self._scratch, attended)]
        yield from project(attended, {attn.o_proj: hidden})

        yield [_norm(layer.post_attention_layernorm, hidden, normed)]
        yield from project(normed, {mlp.gate_proj: self._gate, mlp.up_proj: self._up})
        yield [SiluGate(matrix(self._gate), matrix(self._up), self._up.shape[1])]
        yield from project(self._up, {mlp.down_proj: hidden})

    def _rotate(self, x: Tensor) -> Operation:
        cos, sin = matrix(self._cos), matrix(self._sin)
        return Rotate(matrix(x), cos, sin, self._heads(x), self._head_width)

    def _heads(self, x: Tensor) -> int:
        return int(x.shape[1] // self._head_width)


def _norm(module: Any, x: Tensor, out: Tensor) -> Operation:
    width = len(module.weight)
    groups = x.shape[1] // width
    return RmsNorm(matrix(x), matrix(out), module.weight, groups, width, module.variance_epsilon)
