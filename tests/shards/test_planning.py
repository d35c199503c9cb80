"""Which layers go where. It is only arithmetic, so the devices are made up."""

import random
from dataclasses import replace
from itertools import combinations, pairwise
from math import inf

import pytest

from tests.cluster.test_placement import GIB, worker
from xinf.cluster.placement import Need, Room
from xinf.cluster.state import Constraints
from xinf.errors import InvalidRequestError
from xinf.model.blocks import Blocks
from xinf.model.llm.transformers.backend import TransformersBackend
from xinf.model.sharding import divide

LLAMA_70B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
WEIGHT_BYTES = 2 * 70_553_706_496
GEMMA_4 = LLAMA_70B | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 9,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 3,
}


def need(count, config=LLAMA_70B, **constraints):
    footprint = TransformersBackend({}).staged_footprint(config, WEIGHT_BYTES, count)
    return Need(footprint, Constraints(n_worker=count, is_sharded=True, **constraints))


def layers(spot):
    return [(part.worker, part.shard.start, part.shard.end) for part in spot.parts]


def test_layers_follow_free_memory_and_the_ends_count_their_tables():
    def sizes(rooms, embedding):
        blocks = Blocks(10, embedding, 9, (1,) * 30, tuple(range(1, 30)))
        return [end - start for start, end in divide(blocks, rooms, tokens=1)]

    assert sizes([410, 210], embedding=0) == [20, 10]
    assert sizes([510, 510, 510], embedding=30) == [9, 12, 9]


@pytest.mark.parametrize("seed", range(50))
def test_the_most_even_of_the_legal_plans_that_fit_is_found(seed):
    draw = random.Random(seed)
    cuts = tuple(sorted(draw.sample(range(1, 12), 6)))
    blocks = Blocks(5, draw.randint(0, 30), 10, tuple(draw.choices(range(4), k=12)), cuts)
    rooms = [draw.randint(20, 150) for _ in range(3)]

    def cost(stages):
        loads = [blocks.weight_bytes(*own) + blocks.kv_bytes(*own, 2) for own in stages]
        pairs = zip(loads, rooms, strict=True)
        return sum(load**2 / (room - 5) if 5 + load <= room else inf for load, room in pairs)

    plans = [list(pairwise((0, *chosen, 12))) for chosen in combinations(cuts, 2)]
    least = min(map(cost, plans))
    best = [plan for plan in plans if least < inf and cost(plan) == pytest.approx(least)]
    assert divide(blocks, rooms, tokens=2) in (best or [None])


def test_a_model_that_fits_no_gpu_is_spread_over_the_roomiest():
    reports = [
        worker(f"{host}:1", gpus=free)
        for host, free in zip("abcd", ([40], [8, 80], [10], [40]), strict=True)
    ]
    whole = TransformersBackend({}).footprint(LLAMA_70B, WEIGHT_BYTES)
    assert Room(reports).place(Need(whole), 1) == []

    [spot] = Room(reports).place(need(3), 1)
    assert layers(spot) == [("b:1", 0, 40), ("a:1", 40, 61), ("d:1", 61, 80)]
    assert [part.gpus for part in spot.parts] == [(1,), (0,), (0,)]
    [tokens] = {part.shard.kv_tokens for part in spot.parts}
    assert [part.kv_bytes for part in spot.parts] == [n * 4096 * tokens for n in (40, 21, 19)]
    assert sum(part.reserved_bytes - part.kv_bytes - GIB for part in spot.parts) >= WEIGHT_BYTES
    assert all(
        part.reserved_bytes <= n * GIB for part, n in zip(spot.parts, (80, 40, 40), strict=True)
    )


def test_workers_on_one_host_do_not_count_its_memory_twice():
    assert Room([worker("a:1", cpu=100), worker("a:2", cpu=100)]).place(need(2), 1) == []
    [spot] = Room([worker("a:1", cpu=150), worker("a:2", cpu=150)]).place(need(2), 1)
    assert layers(spot) == [("a:1", 0, 40), ("a:2", 40, 80)]


@pytest.mark.parametrize(("spare_gib", "homes"), [(90, ["b:1", "c:1"]), (10, ["a:1", "b:1"])])
def test_the_worker_where_a_stage_crashed_is_used_again_only_if_it_is_needed(spare_gib, homes):
    reports = [worker("a:1", cpu=120), worker("b:1", cpu=100), worker("c:1", cpu=spare_gib)]
    [spot] = Room(reports).place(replace(need(2), avoid="a:1"), 1)
    assert [part.worker for part in spot.parts] == homes


def test_a_refusal_gives_the_whole_need_and_each_workers_room():
    refusal = Room([worker("a:1", cpu=60), worker("b:1", cpu=50)]).refusal("big", need(2), 1)
    assert "133.84 GiB in whole layers over 2 workers" in refusal.message
    assert "cpu:0 of b:1 has 50.00 GiB" in refusal.message


@pytest.mark.parametrize("field", ["hidden_size", "vocab_size", "head_dim"])
def test_a_size_beyond_any_float_is_refused_like_any_other(field):
    room = Room([worker("a:1", cpu=60), worker("b:1", cpu=50)])
    wanted = need(2, LLAMA_70B | {field: 10**400})
    assert room.place(wanted, 1) == []
    assert "not enough memory" in room.refusal("big", wanted, 1).message


def test_layers_that_share_kv_stay_together():
    [spot] = Room([worker("a:1", cpu=400), worker("b:1", cpu=150)]).place(need(2, GEMMA_4), 1)
    assert layers(spot) == [("a:1", 0, 4), ("b:1", 4, 9)]


@pytest.mark.parametrize(
    ("config", "count", "reason"),
    [
        (LLAMA_70B | {"num_hidden_layers": 2}, 3, "has 2 layers. It can have at most 2 stages"),
        (LLAMA_70B | {"num_hidden_layers": None}, 2, "2 to 512 layers .* gives none"),
        (LLAMA_70B | {"num_hidden_layers": 10**12}, 2, "2 to 512 layers .* gives more"),
        (GEMMA_4 | {"num_hidden_layers": 3}, 4, "at most 3 stages"),
        (LLAMA_70B | {"model_type": ["llama"]}, 2, "only these families"),
        (GEMMA_4, 6, "those from 4 on share their KV and must stay together"),
        (GEMMA_4 | {"hidden_size_per_layer_input": 256}, 2, "also reads the tokens' embeddings"),
        (LLAMA_70B | {"model_type": "jamba"}, 2, "This one is 'jamba'"),
    ],
)
def test_an_illegal_cut_is_refused_with_the_reason(config, count, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        need(count, config)
