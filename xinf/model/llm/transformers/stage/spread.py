"""Spreads a model's layers over several devices of one process."""

import json
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from xinf.engine.options import EngineOptions
from xinf.engine.step import Step
from xinf.model.blocks import Shard
from xinf.model.llm.transformers.checkpoint import weight_files
from xinf.model.llm.transformers.executor import Runner
from xinf.model.llm.transformers.footprint import footprint
from xinf.model.llm.transformers.kernels.paging import Readout
from xinf.model.llm.transformers.packed import PackedRunner
from xinf.model.llm.transformers.stage.cuts import legal_cuts
from xinf.model.sharding import divide

_AMPLE = 2**60  # bytes. Placement has found the room, and gives each device the same


def equal_shards(folder: Path, options: EngineOptions, count: int) -> list[Shard]:
    config = json.loads((folder / "config.json").read_bytes())
    size = sum(path.stat().st_size for path in weight_files(folder))
    blocks = footprint(options, config, size, legal_cuts(config, count, "n_gpu")).accelerator.blocks
    stages = blocks and divide(blocks, [_AMPLE] * count, tokens=0)
    assert stages, "there are enough cuts, and room for anything"
    return [Shard(index, count, *own, kv_tokens=0) for index, own in enumerate(stages)]


def spread(runners: Sequence[Runner]) -> Runner:
    """The devices take turns, and the hidden state goes from each straight to the next."""
    *earlier, last = (runner for runner in runners if isinstance(runner, PackedRunner))

    def run(step: Step, pending: Tensor | None = None) -> Readout:
        hidden = None
        for runner in earlier:
            hidden = runner(step, pending, hidden, reads_all=True).hidden
        return last(step, pending, hidden)

    return run
