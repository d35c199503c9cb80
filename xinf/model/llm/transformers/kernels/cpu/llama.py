"""All the layers of a Llama-like model as one program, on the stock modules' own weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from xinf.model.llm.transformers.kernels.cpu import attention
from xinf.model.llm.transformers.kernels.cpu.linear import linear
from xinf.model.llm.transformers.kernels.cpu.program import Operation, Program, matrix
from xinf.model.llm.transformers.kernels.cpu.rowwise import RmsNorm, Rotate, SiluGate
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Pages, Scoring
from xinf.model.llm.transformers.vision.rows import ImageRows


class FusedLlama:
    def __init__(
        self, model: Any, pages: Mapping[int, Pages], windows: list[int | None], max_rows: int
    ) -> None:
        self._decoder, self._head = model.get_decoder(), model.get_output_embeddings()
        if (activation := self._decoder.config.hidden_act) != "silu":
            raise ValueError(f"the activation is {activation}, not silu")
        attn, mlp = self._decoder.layers[0].self_attn, self._decoder.layers[0].mlp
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
        self._scratch = attention.scratch_for(pages[0], heads, threads)
        self._program = Program(
            *(
                stage
                for index, layer in enumerate(self._decoder.layers)
                for stage in self._stages(layer, pages[index], windows[index])
            )
        )

    def __call__(self, batch: PackedBatch) -> Tensor:
        rows = batch.num_rows
        self._hidden[:rows] = embedded = self._decoder.embed_tokens(batch.tokens)
        ImageRows(batch.chunks, batch.device).overwrite("inputs_embeds", self._hidden)
        cos, sin = self._decoder.rotary_emb(embedded, batch.positions[None])
        self._cos[:rows], self._sin[:rows] = cos[0], sin[0]
        parts = min(torch.get_num_threads(), len(self._scratch))
        self._program.run(attention.describe(batch, parts))
        logits: Tensor = self._head(self._decoder.norm(self._hidden[batch.logit_rows]))
        return logits

    def _stages(self, layer: Any, pages: Pages, window: int | None) -> Iterator[list[Operation]]:
        attn, mlp = layer.self_attn, layer.mlp
        hidden, normed, attended = self._hidden, self._normed, self._attended
        queries, keys, values = self._queries, self._keys, self._values

        yield [_norm(layer.input_layernorm, hidden, normed)]
        yield [
            _linear(attn.q_proj, normed, queries),
            _linear(attn.k_proj, normed, keys),
            _linear(attn.v_proj, normed, values),
        ]
        if hasattr(attn, "q_norm"):
            yield [_norm(attn.q_norm, queries, queries), _norm(attn.k_norm, keys, keys)]
        yield [self._rotate(queries), self._rotate(keys)]
        yield [attention.store(pages, keys, values)]
        scoring = Scoring(attn.scaling, window)
        yield [attention.attend(queries, pages, scoring, self._scratch, attended)]
        yield [_linear(attn.o_proj, attended, hidden, add=True)]

        yield [_norm(layer.post_attention_layernorm, hidden, normed)]
        yield [_linear(mlp.gate_proj, normed, self._gate), _linear(mlp.up_proj, normed, self._up)]
        yield [SiluGate(matrix(self._gate), matrix(self._up), self._up.shape[1])]
        yield [_linear(mlp.down_proj, self._up, hidden, add=True)]

    def _rotate(self, x: Tensor) -> Operation:
        cos, sin = matrix(self._cos), matrix(self._sin)
        return Rotate(matrix(x), cos, sin, self._heads(x), self._head_width)

    def _heads(self, x: Tensor) -> int:
        return int(x.shape[1] // self._head_width)


def _linear(module: Any, x: Tensor, out: Tensor, *, add: bool = False) -> Operation:
    return linear(x, module.weight.panels, module.bias, out, add=add)


def _norm(module: Any, x: Tensor, out: Tensor) -> Operation:
    width = len(module.weight)
    groups = x.shape[1] // width
    return RmsNorm(matrix(x), matrix(out), module.weight, groups, width, module.variance_epsilon)
