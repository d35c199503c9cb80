"""The supervisor's policies, on simulated workers and a clock that the tests move."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.simulation import GIB, TIMING, SimulatedWorker, Simulation, large_cluster
from xinf.cluster.backlog import RETRY_SECONDS
from xinf.cluster.state import Device
from xinf.cluster.store import Store
from xinf.errors import InvalidRequestError, LaunchError, NotFoundError, XinfError
from xinf.protocol.management import LaunchRequest

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "state.db") as opened:
        yield opened


def cluster(store, *gpu_gib):
    """One host with one GPU for each size."""
    workers = [SimulatedWorker(f"host{n}:1", [gib]) for n, gib in enumerate(gpu_gib)]
    return Simulation(store, workers), *workers


def running(*workers):
    replicas = (replica for worker in workers for replica in worker.replicas.values())
    return sorted((replica.assignment.launch.uid, replica.stage) for replica in replicas)


async def states(sim):
    return {model.uid: model.state for model in (await sim.supervisor.status()).models}


async def launch(sim, uid, weights_gib, **fields):
    await sim.launch(uid, weights_gib, **fields)
    await sim.converge()


def use(sim, uid):
    deployment = sim.supervisor.deployments.find(uid)
    deployment.last_used = sim.now
    sim.supervisor.wake(deployment)


async def test_200_workers_converge_on_2000_replicas_and_then_nothing_moves(store):
    sim = await large_cluster(store)
    await sim.converge()
    await sim.advance(2, step=1)
    workers = sim.workers.values()
    assert sum(len(worker.started) for worker in workers) == 2000
    assert set(Counter(running(*workers)).values()) == {10}
    assert all(len(set(running(worker))) == len(worker.replicas) for worker in workers)
    assert all(device.free_bytes >= 0 for w in workers for device in w.report().devices)


async def test_a_launch_that_does_not_fit_whole_starts_nothing_and_frees_its_uid(store):
    sim, worker = cluster(store, 24)
    await sim.launch("m", 10, replica=3)
    await sim.advance(1)
    assert "11.00 GiB" in (await sim.supervisor.progress("m")).error
    assert (worker.started, store.read("launches")) == ([], {})
    await launch(sim, "m", 10, replica=2)


async def test_a_launch_waits_a_while_for_a_first_worker(store):
    sim, worker = cluster(store, 24)
    worker.is_reachable = False
    await sim.launch("early", 1)
    await sim.advance(TIMING.worker_timeout - 1)
    await sim.launch("late", 1)
    await sim.advance(2)
    assert "no worker" in (await sim.supervisor.progress("early")).error
    worker.is_reachable = True
    await sim.converge()
    assert await states(sim) == {"late": "ready"}


async def test_restarts_back_off_and_end_in_a_failed_state_that_scaling_leaves(store):
    sim, worker = cluster(store, 24)
    await launch(sim, "m", 1)
    worker.broken.add("m")
    worker.crash(*worker.replicas)
    crashed, starts = sim.now, []
    for _ in range(120):
        await sim.advance(0.25)
        starts += [sim.now - crashed] * (len(worker.started) - 1 - len(starts))
    assert starts == [0.25, 1.5, 3.75, 8.0]  # a crash is seen one step after each start
    model = await sim.supervisor.describe("m")
    assert (model.state, model.restarts, worker.replicas) == ("failed", 4, {})
    assert "A simulated crash." in model.error

    worker.broken.clear()
    await sim.supervisor.scale("m", 1, wait_ready=False)
    await sim.converge()


async def test_crashes_far_apart_or_all_at_once_are_not_a_loop(store):
    sim, worker = cluster(store, 80)
    await launch(sim, "m", 1, replica=8)
    for pause in (0, 0, 61, 61, 61, 61, 61):
        await sim.advance(pause, step=1)
        for replica_id in list(worker.replicas):
            worker.crash(replica_id)
        await sim.converge()
    assert await states(sim) == {"m": "ready"}


async def test_a_replica_that_crashes_on_one_worker_is_tried_on_another(store):
    sim, roomy, other = cluster(store, 80, 8)
    await launch(sim, "m", 1)
    roomy.crash(*roomy.replicas)
    await sim.converge()
    assert (running(roomy), running(other)) == ([], [("m", "ready")])


async def test_a_lost_workers_replica_moves_and_its_return_leaves_no_duplicate(store):
    sim, first, second = cluster(store, 80, 40)
    await launch(sim, "m", 1)
    first.is_reachable = False
    await sim.advance(TIMING.worker_timeout - 1)
    assert running(second) == []
    await sim.advance(2)
    assert running(second) == [("m", "ready")]
    assert [worker.address for worker in await sim.supervisor.workers()] == [second.address]
    first.is_reachable = True
    await sim.advance(1)
    assert running(first, second) == [("m", "ready")]


async def test_a_frozen_worker_does_not_hold_up_other_launches(store):
    sim, frozen, healthy = cluster(store, 80, 40)
    await launch(sim, "stuck", 1)
    frozen.is_reachable = False
    terminating = asyncio.create_task(sim.supervisor.terminate("stuck"))
    await sim.launch("m", 1, worker_ip="host1")
    await sim.advance(2)
    assert running(healthy) == [("m", "ready")]
    await sim.advance(TIMING.worker_timeout)
    await terminating


async def test_a_new_supervisor_adopts_the_replicas_of_a_worker_that_reports_late(store):
    sim, late, prompt = cluster(store, 80, 40)
    await launch(sim, "m", 1)
    sim.start_supervisor()
    late.is_reachable = False
    await sim.launch("new", 1)
    await sim.advance(TIMING.worker_timeout - 1)
    assert await states(sim) == {"m": "recovering", "new": "ready"}
    late.is_reachable = True
    await sim.converge()
    assert (len(late.started), running(prompt)) == (1, [("new", "ready")])


async def test_a_new_supervisor_does_not_wait_for_ever_for_a_worker(store):
    sim, gone, other = cluster(store, 80, 40)
    await launch(sim, "m", 1)
    sim.start_supervisor()
    gone.is_reachable = False
    await sim.advance(TIMING.worker_timeout + 1)
    assert running(other) == [("m", "ready")]


async def test_a_saved_launch_whose_engine_is_gone_says_so_and_can_be_removed(store):
    sim, _ = cluster(store, 80)
    await launch(sim, "m", 1)
    store.put("launches", "m", store.read("launches")["m"].replace("Transformers", "Abacus"))
    sim.start_supervisor()
    with pytest.raises(NotFoundError, match="no engine named 'Abacus'"):
        await sim.supervisor.describe("m")
    await sim.supervisor.terminate("m")
    assert store.read("launches") == {}


async def test_scaling_down_keeps_hosts_apart_and_lets_requests_finish(store):
    sim, first, second = cluster(store, 80, 80)
    await launch(sim, "m", 1, replica=4)
    first.busy.add("m")
    await sim.supervisor.scale("m", 2, wait_ready=False)
    await sim.advance(1)
    assert running(first) == [("m", "draining"), ("m", "ready")]
    assert running(second) == [("m", "ready")]


async def test_scaling_beyond_the_memory_is_refused_and_changes_nothing(store):
    sim, _ = cluster(store, 24)
    await launch(sim, "m", 10)
    with pytest.raises(InvalidRequestError, match="2 more replicas"):
        await sim.supervisor.scale("m", 3, wait_ready=False)
    assert (await sim.supervisor.describe("m")).replica == 1


async def test_an_idle_model_sleeps_and_stays_asleep_through_a_restart(store):
    sim, worker = cluster(store, 24)
    await launch(sim, "m", 1, idle_timeout=30)
    await sim.advance(20)
    use(sim, "m")
    await sim.advance(20)
    assert await states(sim) == {"m": "ready"}
    await sim.advance(11)
    sim.start_supervisor()
    await sim.advance(1)
    assert (await states(sim), running(worker)) == ({"m": "sleeping"}, [])
    use(sim, "m")
    await sim.converge()
    assert running(worker) == [("m", "ready")]


async def test_the_least_recently_used_model_gives_way_and_never_a_pinned_one(store):
    sim, worker = cluster(store, 40)
    await launch(sim, "pinned", 8)
    for uid in ("recent", "stale"):
        await launch(sim, uid, 8, idle_timeout=3600)
    await sim.advance(TIMING.min_residence)
    use(sim, "recent")
    plan = await sim.supervisor.dry_run(LaunchRequest(model_name="sim/8", model_uid="new"))
    assert plan.evicts == ["stale"]
    await launch(sim, "new", 8)
    assert [uid for uid, _ in running(worker)] == ["new", "pinned", "recent"]

    await sim.advance(TIMING.min_residence)
    await sim.launch("huge", 25)
    await sim.advance(1)
    assert "not enough memory" in (await sim.supervisor.progress("huge")).error
    assert [uid for uid, _ in running(worker)] == ["new", "pinned", "recent"]


async def test_a_model_whose_eviction_would_not_help_is_left_alone(store):
    sim, *_ = cluster(store, 8, 24)
    await launch(sim, "small", 2, idle_timeout=3600, worker_ip="host0")
    await launch(sim, "large", 16, idle_timeout=3600)
    await launch(sim, "new", 16)
    assert await states(sim) == {"small": "ready", "large": "sleeping", "new": "ready"}


async def test_a_newcomer_waits_for_the_drain_and_keeps_its_turn(store):
    sim, worker = cluster(store, 24)
    await launch(sim, "old", 16, idle_timeout=3600)
    worker.busy.add("old")
    await sim.launch("new", 16)
    await sim.advance(30)
    use(sim, "old")
    await sim.advance(1)
    assert running(worker) == [("old", "draining")]
    worker.busy.clear()
    await sim.advance(1)
    assert running(worker) == [("new", "ready")]


async def test_two_models_that_are_both_in_demand_take_long_turns(store):
    sim, worker = cluster(store, 24)
    for uid in "ab":
        await launch(sim, uid, 16, idle_timeout=3600)
    worker.started.clear()
    for _ in range(4 * 60):
        use(sim, "a")
        use(sim, "b")
        await sim.advance(0.25)
    assert [each.launch.uid for each in worker.started] == list("ababa")


@pytest.mark.parametrize("with_supervisor", [False, True])
async def test_a_launch_on_one_address_follows_its_worker_to_a_new_port(store, with_supervisor):
    sim, old, elsewhere = cluster(store, 24, 80)
    await launch(sim, "m", 1, worker_ip=old.address)
    old.is_reachable = False
    new = sim.workers["host0:2"] = SimulatedWorker("host0:2", [24])
    if with_supervisor:
        sim.start_supervisor()
    await sim.advance(TIMING.worker_timeout - 1)
    assert running(new) == []
    await sim.advance(2)
    assert (running(new), running(elsewhere)) == ([("m", "ready")], [])

    await sim.launch("mistyped", 1, worker_ip=old.address)
    await sim.advance(1)
    assert "no worker is at host0:1" in (await sim.supervisor.progress("mistyped")).error


class CpuWorker(SimulatedWorker):
    def report(self):
        return replace(super().report(), devices=(Device("cpu", 0, "", 64 * GIB, 64 * GIB),))


async def test_a_model_on_a_gpu_waits_for_one_and_does_not_move_to_a_cpu(store):
    gpu, cpu = SimulatedWorker("gpu:1", [24]), CpuWorker("cpu:1", [])
    sim = Simulation(store, [gpu, cpu])
    await launch(sim, "m", 1)
    gpu.is_reachable = False
    await sim.advance(TIMING.worker_timeout + 1)
    sim.start_supervisor()
    await sim.advance(TIMING.worker_timeout + 1)
    assert cpu.started == []
    assert "needs 1 GPU" in (await sim.supervisor.describe("m")).error
    gpu.is_reachable = True
    await sim.converge()


async def test_a_locked_store_stops_neither_recovery_nor_waking_and_is_caught_up(store):
    sim, first, second = cluster(store, 80, 40)
    await launch(sim, "m", 1)
    await launch(sim, "lazy", 1, idle_timeout=5)
    await sim.advance(6)
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        first.is_reachable = False
        await sim.advance(TIMING.worker_timeout + 1)
        use(sim, "lazy")
        await sim.converge()
        assert running(second) == [("lazy", "ready"), ("m", "ready")]
        with store.impatient(), pytest.raises(XinfError, match="locked"):
            await sim.supervisor.scale("m", 2, wait_ready=False)
        with store.impatient(), pytest.raises(XinfError, match="locked"):
            await sim.supervisor.terminate("m")
        assert (await sim.supervisor.describe("m")).replica == 1
    await sim.advance(RETRY_SECONDS)
    assert list(store.read("workers")) == [second.address]
    sim.start_supervisor()
    assert not sim.supervisor.deployments.find("lazy").is_asleep


async def test_a_launch_is_surveyed_by_any_worker_that_can_and_a_failure_names_one(store):
    async def fail(spec):
        raise LaunchError("The disk is full.")

    sim, first, second = cluster(store, 80, 40)
    first.survey = fail
    await launch(sim, "m", 1)
    assert running(second) == [("m", "ready")]
    second.survey = fail
    await sim.launch("other", 1)
    await sim.advance(2)
    error = (await sim.supervisor.progress("other")).error
    assert "The disk is full." in error
    assert second.address in error


async def test_a_launch_that_gave_up_tries_again_when_its_healthy_replica_is_lost(store):
    sim, healthy, faulty = cluster(store, 8, 80)
    await launch(sim, "m", 5, replica=2)
    faulty.broken.add("m")
    faulty.crash(*faulty.replicas)
    await sim.advance(20)
    assert "crashed 5 times" in (await sim.supervisor.describe("m")).error
    faulty.broken.clear()
    healthy.is_reachable = False
    await sim.advance(TIMING.worker_timeout + 1)
    assert running(faulty) == [("m", "ready")] * 2


@pytest.mark.parametrize("seconds_before_restart", [0, 0.25], ids=["unmeasured", "measured"])
async def test_an_unfinished_launch_waits_through_a_restart(store, seconds_before_restart):
    sim, worker = cluster(store, 24)
    await sim.launch("m", 1)
    await sim.advance(seconds_before_restart)
    worker.is_reachable = False
    sim.start_supervisor()
    await sim.advance(3 * TIMING.worker_timeout)
    worker.is_reachable = True
    await sim.converge()
    assert running(worker) == [("m", "ready")]


async def test_scaling_a_sleeping_model_is_checked_and_a_refusal_says_how_many_fit(store):
    sim, _ = cluster(store, 24)
    await launch(sim, "m", 10, idle_timeout=5)
    await sim.advance(10)
    with pytest.raises(InvalidRequestError, match="500 more replicas of 'm', only for 2"):
        await sim.supervisor.scale("m", 500, wait_ready=False)
    await sim.supervisor.scale("m", 2, wait_ready=False)
    assert await states(sim) == {"m": "sleeping"}
