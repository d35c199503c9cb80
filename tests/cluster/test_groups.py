"""Replicas that span workers, and replicas that are pinned one by one."""

import pytest

from benchmarks.simulation import GIB, TIMING
from tests.cluster.simulated import worker
from xinf.errors import InvalidRequestError
from xinf.model.memory import Node

pytestmark = pytest.mark.anyio


async def spanning(simulate, *gpu_gib, **fields):
    """A model of 30 GiB over two of these workers."""
    workers = [worker(f"host{n}:1", gib) for n, gib in enumerate(gpu_gib)]
    sim = simulate(*workers)
    await sim.launch("m", 30, n_worker=2, **fields)
    await sim.converge()
    return sim, *workers


def parts(*workers):
    """The ranks and stages on each worker."""
    return [[(r.assignment.rank, r.stage) for r in each.replicas.values()] for each in workers]


async def test_a_model_too_big_for_one_worker_is_shared_equally_and_served_by_its_head(simulate):
    sim, first, second, small = await spanning(simulate, 24, 18, 8)
    [head], [follower] = first.started, second.started
    port = head.node.head_port
    assert port > 0
    assert head.node == Node(0, 2, "host0", "host0", port)
    assert follower.node == Node(1, 2, "host1", "host0", port)
    assert head.reserved_bytes == follower.reserved_bytes == 15 * GIB + head.kv_bytes
    assert [placed.worker for placed in sim.supervisor.deployments.find("m").ready] == ["host0:1"]
    model = await sim.supervisor.describe("m")
    assert (model.replica, model.n_worker, len(model.replicas), small.started) == (1, 2, 2, [])


async def test_it_is_ready_only_when_every_part_is(simulate):
    sim = simulate(first := worker("a:1", 24), slow := worker("b:1", 20))
    slow.work = lambda: None
    await sim.launch("m", 30, n_worker=2)
    await sim.advance(3)
    assert parts(first, slow) == [[(0, "ready")], [(1, "loading")]]
    assert (await sim.supervisor.progress("m")).stage == "loading"
    assert sim.supervisor.deployments.find("m").ready == []


@pytest.mark.parametrize(
    ("others", "fact"),
    [
        ([], "needs 2 workers"),
        ([("b:1", 24, False)], "on b:1, it is not installed"),
        ([("127.0.0.1:1", 24, True)], "that can reach one another"),
        ([("b:1", 8, True)], "15.50 GiB on each of 2 workers"),
        ([("a:2", 24, True)], "not enough memory"),  # the same GPU
    ],
)
async def test_it_is_placed_whole_or_not_at_all(simulate, others, fact):
    workers = [worker("a:1", 24), *(worker(name, gib, wide=has) for name, gib, has in others)]
    sim = simulate(*workers)
    await sim.launch("m", 30, n_worker=2, model_engine="Wide")
    await sim.advance(2)
    assert fact in (await sim.supervisor.progress("m")).error
    assert not any(each.started for each in workers)


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]], ids=str)
async def test_a_crash_of_any_part_restarts_all_and_counts_once(simulate, ranks):
    sim, *workers = await spanning(simulate, 24, 20)
    for rank in ranks:
        workers[rank].crash(*workers[rank].replicas)
    await sim.converge()
    assert [len(each.started) for each in workers] == [2, 2]
    assert sorted(parts(*workers)) == [[(0, "ready")], [(1, "ready")]]
    assert (await sim.supervisor.describe("m")).restarts == 1


async def test_a_part_that_keeps_crashing_ends_the_attempts(simulate):
    sim, first, second = await spanning(simulate, 24, 20)
    second.broken.add("m")
    second.crash(*second.replicas)
    await sim.advance(30)
    assert ((await sim.supervisor.describe("m")).state, parts(first, second)) == (
        "failed",
        [[], []],
    )


async def test_the_loss_of_a_worker_moves_the_group_and_its_return_adds_nothing(simulate):
    sim, first, lost, spare = await spanning(simulate, 24, 22, 20)
    lost.is_reachable = False
    await sim.advance(TIMING.worker_timeout + 2)
    assert (len(first.started), parts(first, spare)) == (2, [[(0, "ready")], [(1, "ready")]])
    lost.is_reachable = True
    await sim.advance(1)
    assert (len(first.started), lost.replicas) == (2, {})


async def test_a_new_supervisor_adopts_a_group_whose_parts_report_apart(simulate):
    sim, first, late = await spanning(simulate, 24, 20)
    sim.start_supervisor()
    late.is_reachable = False
    await sim.advance(TIMING.worker_timeout - 1)
    assert (await sim.supervisor.describe("m")).state == "recovering"
    late.is_reachable = True
    await sim.converge()
    assert (len(first.started), len(late.started)) == (1, 1)


async def test_the_other_parts_stay_until_the_head_has_drained(simulate):
    sim, first, second = await spanning(simulate, 24, 20, idle_timeout=5)
    first.busy.add("m")
    await sim.advance(10)
    assert parts(first, second) == [[(0, "draining")], [(1, "ready")]]
    first.busy.clear()
    await sim.advance(1)
    assert parts(first, second) == [[], []]


async def test_evicting_a_group_frees_all_of_its_workers(simulate):
    sim, first, second = await spanning(simulate, 24, 20, idle_timeout=3600)
    await sim.launch("new", 15, worker_ip="host1")
    await sim.converge()
    assert (first.replicas, [each.launch.uid for each in second.started]) == ({}, ["m", "new"])


def pin(host, gpu, label=None):
    return {"replica_uid": label, "devices": [{"worker_ip": host, "gpu_idx": [gpu]}]}


async def test_each_pinned_replica_has_its_own_place_and_returns_to_it(simulate):
    async def places():
        await sim.converge()
        replicas = (await sim.supervisor.describe("m")).replicas
        return {each.replica_uid: (each.worker, each.gpus) for each in replicas}

    sim = simulate(first := worker("a:1", 24, 20), worker("b:1", 24, 24), worker("c:1", 80))
    await sim.launch("m", 2, replica=2, replica_config=[pin("b:1", 1), pin("a", 1, "east")])
    pinned = {"m-0": ("b:1", [1]), "east": ("a:1", [1])}
    assert await places() == pinned
    sim.start_supervisor()
    first.crash(*first.replicas)
    assert await places() == pinned
    await sim.supervisor.scale("m", 3, wait_ready=False)
    assert await places() == pinned | {None: ("c:1", [0])}
    await sim.supervisor.scale("m", 1, wait_ready=False)
    await sim.advance(1)
    assert await places() == {"m-0": ("b:1", [1])}


async def test_a_pin_that_does_not_fit_is_the_one_that_the_refusal_describes(simulate):
    sim = simulate(worker("a:1", 80), worker("b:1", 4))
    await sim.launch("m", 10, replica_config=[pin("a", 0), pin("b", 0)])
    await sim.advance(2)
    assert "cuda:0 of b:1 has 4.00 GiB" in (await sim.supervisor.progress("m")).error


@pytest.mark.parametrize("clash", [{"replica": 3}, {"n_gpu": 1}, {"worker_ip": "a"}], ids=str)
async def test_pins_are_refused_beside_another_word_on_placement(simulate, clash):
    with pytest.raises(InvalidRequestError, match=f"replica_config: .* {next(iter(clash))} says"):
        await simulate().launch("m", 2, replica_config=[pin("a", 0), pin("b", 0)], **clash)
