"""Tiny models cut into stages, in one process, against stock transformers on the whole."""

import asyncio
import pickle
import random
import threading
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.cache import SHARED_CACHE
from tests.engine.driving import (
    GREEDY,
    TIGHT,
    generate,
    load,
    random_requests,
    stock_greedy,
    tokens_of,
)
from tests.engine.tiny_models import FAMILIES, VOCAB_SIZE, save_tiny_model
from tests.model.test_quantized import with_bitsandbytes, with_fp8
from xinf.engine.engine import Engine
from xinf.engine.options import EngineOptions
from xinf.engine.pipeline import FirstStage, LaterStage
from xinf.engine.request import Request, SamplingParams
from xinf.errors import LaunchError
from xinf.model.blocks import Shard
from xinf.model.llm.transformers.checkpoint import load_model
from xinf.model.llm.transformers.loader import load_stage
from xinf.model.llm.transformers.stage import cuts

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

WINDOWS = ["sliding_attention", "full_attention"]


def shards(*bounds):
    ranges = list(pairwise(bounds))
    return [Shard(n, len(ranges), *own, TIGHT["kv_cache_tokens"]) for n, own in enumerate(ranges)]


class Wire:
    """Pickles each hop, and delays it so that later ones overtake it."""

    def __init__(self, stage):
        self.stage, self.draw = stage, random.Random(0)
        self.under_way = self.most_under_way = self.largest_result = 0

    async def __call__(self, hop):
        self.under_way += 1
        self.most_under_way = max(self.most_under_way, self.under_way)
        try:
            await asyncio.sleep(self.draw.choice([0, 0, 0.004]))
            result = pickle.dumps(await self.stage.run(pickle.loads(pickle.dumps(hop))))
        finally:
            self.under_way -= 1
        self.largest_result = max(self.largest_result, len(result))
        return pickle.loads(result)


@contextmanager
def pipeline(folder, *bounds, wrap=lambda index, compute: compute, **options):
    options = EngineOptions(device="cpu", num_threads=1, **TIGHT | options)
    first, *_ = stages = [load_stage(folder, options, SHARED_CACHE, s) for s in shards(*bounds)]
    computes = [wrap(index, stage.compute) for index, stage in enumerate(stages)]
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    wire = None
    for compute in reversed(computes[1:]):
        wire = Wire(LaterStage(compute, wire))
    try:
        yield Engine(first.scheduler, FirstStage(computes[0], wire, loop), first.info), wire
    finally:
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.05), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def four_layers(family, folder, **changes):
    config = FAMILIES[family][1]
    changes["n_layer" if "n_layer" in config else "num_hidden_layers"] = 4
    if "layer_types" in config:
        changes["layer_types"] = WINDOWS * 2
    return save_tiny_model(family, folder, torch.bfloat16, **changes)


@pytest.mark.parametrize("family", sorted(cuts.FAMILIES))
def test_three_stages_equal_the_stock_model(family, tmp_path):
    changes, bounds = {}, (0, 1, 3, 4)
    if family == "gemma4_text":
        changes, bounds = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 1}, (0, 1, 4)
    folder, requests = four_layers(family, tmp_path, **changes), random_requests(VOCAB_SIZE)
    with pipeline(folder, *bounds) as (engine, wire):
        assert engine.info.summary.endswith(f"stages, {FAMILIES[family][0]}, tuned CPU kernels")
        assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)
    stats = engine.stats()
    assert min(stats.preemptions, stats.cached_prompt_tokens) > 0
    assert (stats.used_pages, wire.most_under_way) == (0, len(bounds) - 1)
    assert wire.largest_result < 4 * VOCAB_SIZE  # which one row of logits would take


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_stage_has_only_its_own_tensors(is_tied, tmp_path):
    folder = four_layers("llama", tmp_path, tie_word_embeddings=is_tied)

    def size(shard=None):
        model = load_model(folder, torch.device("cpu"), "auto", shard)
        return sum(parameter.numel() for parameter in model.parameters())

    table, stand_in, norm = VOCAB_SIZE * 64, 64 * 64, 64
    layer = (size() - table * (1 if is_tied else 2) - norm) // 4
    expected = [table + layer, stand_in + 2 * layer, stand_in + layer + norm + table]
    assert [size(shard) for shard in shards(0, 1, 3, 4)] == expected


def test_quantized_checkpoints_and_portable_kernels(tmp_path):
    (fp8, plain), requests = with_fp8(tmp_path), random_requests(VOCAB_SIZE)[:3]
    bnb = with_bitsandbytes(tmp_path / "4", load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for folder, same in ((fp8, plain), (bnb, bnb), (plain, plain)):
        with pipeline(folder, 0, 1, 2, tuned_kernels=folder is fp8) as (engine, _):
            assert tokens_of(generate(engine, requests)) == stock_greedy(same, requests)


class Multiples:
    """Allows the multiples of a number that follows from the last token."""

    lark = param = ""

    def __init__(self):
        self.factor = 2

    def allowed(self):
        threading.Event().wait(random.choice([0, 0.01]))  # so that some masks are late
        return sum(1 << token for token in range(0, VOCAB_SIZE, self.factor)).to_bytes(26, "little")

    def accept(self, token_id):
        self.factor = 2 + token_id % 7


def test_sampling_scores_and_grammars_equal_the_unsharded_engines(tmp_path):
    def requests():
        sampling = SamplingParams(0.8, top_k=40, presence_penalty=0.5, seed=3)
        options = {"logprobs": 2, "prompt_logprobs": 1}
        return [
            replace(request, constraint=Multiples() if n % 2 else None, **options)
            for n, request in enumerate(random_requests(VOCAB_SIZE, sampling))
        ]

    def scores(outputs):
        return {
            id_: [s for o in own for s in (*o.prompt_scores, *o.scores)]
            for id_, own in outputs.items()
        }

    folder = four_layers("llama", tmp_path)
    whole = generate(load(folder, device="cpu", num_threads=1, **TIGHT), requests())
    with pipeline(folder, 0, 1, 2, 4) as (engine, _):
        assert scores(generate(engine, requests())) == scores(whole)


@pytest.mark.parametrize("faulty", range(3))
def test_a_step_that_fails_in_any_stage_ends_its_requests_and_no_later_ones(faulty, tmp_path):
    def wrap(index, compute):
        calls = iter(range(10**6))

        def flaky(step, hidden, masks):
            if index == faulty and next(calls) == 1:
                return compute(replace(step, chunks=(None,)), hidden, masks)
            return compute(step, hidden, masks)

        return flaky

    folder = four_layers("llama", tmp_path)
    requests = [Request(str(n), (5,) * 40 + (n,), GREEDY, 8) for n in range(8)]
    with pipeline(folder, 0, 1, 2, 4, wrap=wrap, max_num_seqs=2) as (engine, _):
        outputs = generate(engine, requests)
    spared = [request for request in requests if outputs[request.id][-1].error is None]
    assert 4 <= len(spared) < 8
    assert stock_greedy(folder, spared).items() <= tokens_of(outputs).items()
    assert engine.stats().used_pages == 0


def test_a_model_whose_neighbours_would_change_its_result_is_refused(tmp_path):
    options, [shard, _] = EngineOptions(device="cpu", num_threads=1), shards(0, 1, 2)
    with pytest.raises(LaunchError, match="cannot be packed: its rotary frequencies"):
        load_stage(save_tiny_model("phi3/longrope", tmp_path), options, SHARED_CACHE, shard)
