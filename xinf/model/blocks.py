"""A language model as blocks that stages can hold apart: the embedding, each layer and the head."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

FOLDER = "xinf-blocks"  # in a snapshot: a file for each block that was downloaded on its own
WEIGHT_BYTES = (
    f"{FOLDER}/weight_bytes"  # of the whole model, for a plan that is made without the hub
)

NEEDS_SAFETENSORS = "Only weights that are stored as safetensors can be cut into stages."

EMBEDDING, HEAD = "embedding", "head"
COMMON = "common"  # the few small tensors that are in no other block

_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|wte)\.")


@dataclass(frozen=True, slots=True)
class Blocks:
    """How a replica's memory divides among its stages."""

    overhead_bytes: int  # of each stage
    embedding_bytes: int  # and as many for the head: a tied one is held at both ends
    layer_bytes: int
    kv_bytes_per_token: tuple[int, ...]  # of each layer
    cuts: tuple[int, ...]  # the layers that a later stage may start with

    def weight_bytes(self, start: int, end: int) -> int:
        num_ends = (start == 0) + (end == len(self.kv_bytes_per_token))
        return (end - start) * self.layer_bytes + num_ends * self.embedding_bytes

    def kv_bytes(self, start: int, end: int, tokens: int = 1) -> int:
        return tokens * sum(self.kv_bytes_per_token[start:end])


@dataclass(frozen=True, slots=True)
class Shard:
    """One stage's part in a replica's plan."""

    index: int
    count: int
    start: int  # its first layer
    end: int
    kv_tokens: int  # the same in all stages, since they have one page table

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    @property
    def title(self) -> str:
        return f"Stage {self.index + 1} of {self.count} (layers {self.start} to {self.end - 1})"

    def blocks(self) -> list[str]:
        ends = [EMBEDDING] * self.is_first + [HEAD] * self.is_last
        return [COMMON, *ends, *(f"layer-{index}" for index in range(self.start, self.end))]


def files_of(shard: Shard, snapshot: Path) -> list[Path] | None:
    """If all of its blocks were downloaded on their own."""
    paths = [snapshot / FOLDER / f"{block}.safetensors" for block in shard.blocks()]
    return paths if all(map(Path.exists, paths)) else None


def by_block(tensors: Mapping[str, T]) -> defaultdict[str, dict[str, T]]:
    """A checkpoint's tensors. One that has no head uses its embedding for that."""
    found: defaultdict[str, dict[str, T]] = defaultdict(dict)
    for name, tensor in tensors.items():
        found[_block_of(name)][name] = tensor
    if HEAD not in found:
        found[HEAD] = dict(zip(["lm_head.weight"], found[EMBEDDING].values(), strict=False))
    return found


def _block_of(tensor_name: str) -> str:
    if layer := _LAYER.search(tensor_name):
        return f"layer-{int(layer[1])}"
    if _EMBEDDING.search(tensor_name):
        return EMBEDDING
    return HEAD if tensor_name.startswith("lm_head.") else COMMON
