"""Placement on made-up devices, since it is only arithmetic."""

import pytest

from xinf.cluster.placement import Need, Room
from xinf.cluster.state import Assignment, Constraints, Device, ReplicaStatus, WorkerReport
from xinf.model.memory import Demand, Footprint

GIB = 2**30


def worker(address, cpu=64, gpus=(), replicas=(), kind="cuda"):
    devices = [Device("cpu", 0, "cpu", 64 * GIB, cpu * GIB)]
    devices += [Device(kind, index, "gpu", 80 * GIB, free * GIB) for index, free in enumerate(gpus)]
    return WorkerReport(address, "i", 1, address.split(":")[0], tuple(devices), tuple(replicas))


def replica(reserved, used, gpus=()):
    return ReplicaStatus(Assignment("r", None, gpus, reserved * GIB, 0), used_bytes=used * GIB)


def need(weights, min_kv=1, max_kv=100, **constraints):
    demand = Demand(weights * GIB, min_kv * GIB, max_kv * GIB)
    return Need(Footprint(demand, demand), Constraints(**constraints))


def places(room, wanted, count=1):
    return [(spot.worker, spot.gpus) for spot in room.place(wanted, count)]


def test_a_first_model_leaves_room_for_others_on_its_gpu():
    room = Room([worker("a:1", gpus=[80])])
    assert [spot.kv_bytes for spot in room.place(need(16), 1)] == [16 * GIB]
    assert places(room, need(16)) == places(room, need(16)) == [("a:1", (0,))]


def test_a_model_gets_no_more_kv_than_it_can_use():
    [spot] = Room([worker("a:1", gpus=[80])]).place(need(2, max_kv=3), 1)
    assert (spot.kv_bytes, spot.reserved_bytes) == (3 * GIB, 5 * GIB)


def test_a_model_gets_its_whole_context_if_it_fits_and_keeps_what_it_once_had():
    demand = Demand(2 * GIB, GIB, 100 * GIB, kv_bytes_per_token=2**20, context_length=8192)
    footprint = Footprint(demand, demand)

    def kv(free, footprint):
        return [s.kv_bytes / GIB for s in Room([worker("a:1", cpu=free)]).place(Need(footprint), 1)]

    assert (kv(10, footprint), kv(8, footprint)) == ([8], [1.5])
    assert (kv(8, footprint.holding(4096)), kv(8, footprint.holding(8192))) == ([4], [])


def test_replicas_take_less_kv_if_only_then_all_fit():
    spots = Room([worker("a:1", gpus=[22])]).place(need(10), 2)
    assert [spot.kv_bytes for spot in spots] == [GIB, GIB]


@pytest.mark.parametrize(("used", "fits"), [(0, False), (9, False), (10, True), (30, True)])
def test_memory_that_was_promised_and_not_yet_taken_is_not_free(used, fits):
    room = Room([worker("a:1", cpu=20, replicas=[replica(reserved=20, used=used)])])
    assert room.fits(need(9), 1) == fits


def test_workers_on_one_host_do_not_promise_the_same_memory():
    assert len(places(Room([worker("a:1", cpu=16), worker("a:2", cpu=16)]), need(10), 2)) == 1
    assert len(places(Room([worker("a:1", cpu=16), worker("b:1", cpu=16)]), need(10), 2)) == 2


def test_apple_gpus_share_main_memory():
    room = Room([worker("a:1", cpu=16, gpus=[16], kind="mps")])
    assert places(room, need(10)) == [("a:1", (0,))]
    assert places(room, need(10, n_gpu=0)) == []


def test_replicas_spread_over_hosts_before_workers_and_gpus():
    room = Room([worker("a:1", gpus=[80, 70]), worker("a:2", gpus=[60]), worker("b:1", gpus=[4])])
    assert places(room, need(1, max_kv=1), 5) == [
        ("a:1", (0,)),
        ("b:1", (0,)),
        ("a:2", (0,)),
        ("b:1", (0,)),
        ("a:1", (1,)),
    ]


def test_a_model_too_big_for_the_gpus_is_not_moved_to_the_cpu_unasked():
    room = Room([worker("a:1", cpu=64, gpus=[8])])
    assert places(room, need(20)) == []
    assert places(room, need(20, n_gpu=0)) == [("a:1", ())]


def test_several_gpus_share_a_replica_equally():
    room = Room([worker("a:1", gpus=[40, 10, 40]), worker("b:1", gpus=[50])])
    assert places(room, need(70, n_gpu=2), 2) == [("a:1", (0, 2))]


def test_gpu_idx_and_worker_ip_are_honoured():
    room = Room([worker("a:1", gpus=[80, 10]), worker("b:1", gpus=[80, 20])])
    assert places(room, need(2, n_gpu=1, gpu_idx=(1,), worker_ip="a")) == [("a:1", (1,))]
    assert places(room, need(2, worker_ip="b:1")) == [("b:1", (0,))]


def test_a_refusal_gives_what_is_needed_and_what_is_left():
    room = Room([worker("a:1", gpus=[30], replicas=[replica(20, 10, gpus=(0,))])])
    message = room.refusal("big", need(24, min_kv=2), 1).message
    for fact in ("'big'", "26.00 GiB", "24.00 GiB", "2.00 GiB", "a:1 has 20.00 GiB of 80.00 GiB"):
        assert fact in message


@pytest.mark.parametrize(
    ("constraints", "param", "fact"),
    [
        ({"worker_ip": "c"}, "worker_ip", "There are a:1"),
        ({"n_gpu": 2}, "n_gpu", "a:1 has [0]"),
        ({"n_gpu": 1, "gpu_idx": (3,)}, "gpu_idx", "among [3]"),
    ],
)
def test_a_constraint_that_no_worker_meets_is_named(constraints, param, fact):
    error = Room([worker("a:1", gpus=[80])]).refusal("m", need(1, **constraints), 1)
    assert error.param == param
    assert fact in error.message
