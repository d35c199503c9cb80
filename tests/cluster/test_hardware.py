"""Measuring a host. NVML is faked, since the tests have no GPU, and cgroups are trees of files."""

import os
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from xinf.cluster.hardware import Hardware
from xinf.cluster.state import Assignment, ReplicaStatus
from xinf.cluster.worker import Worker

MIB, GIB = 2**20, 2**30


def cpu_of(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return Hardware(root).devices()[0]


def test_without_cgroups_the_cpu_has_the_whole_machine(tmp_path):
    cpu = cpu_of(tmp_path, {})
    assert (cpu.kind, cpu.total_bytes) == ("cpu", psutil.virtual_memory().total)
    assert 0 < cpu.free_bytes < cpu.total_bytes


def test_a_v2_limit_above_our_cgroup_holds_and_page_cache_counts_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/server\n",
        "sys/fs/cgroup/pod/server/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": 200 * MIB,
        "sys/fs/cgroup/pod/memory.current": 150 * MIB,
        "sys/fs/cgroup/pod/memory.stat": f"active_file {10 * MIB}\ninactive_file {30 * MIB}\n",
    }
    cpu = cpu_of(tmp_path, files)
    assert (cpu.total_bytes, cpu.free_bytes) == (200 * MIB, 90 * MIB)


def test_a_v1_container_finds_its_limit_at_the_top_of_the_mount(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {20 * MIB}\n",
    }
    cpu = cpu_of(tmp_path, files)
    assert (cpu.total_bytes, cpu.free_bytes) == (100 * MIB, 50 * MIB)


@pytest.fixture
def three_gpus(monkeypatch):
    users = [
        SimpleNamespace(pid=os.getpid(), usedGpuMemory=3 * GIB),
        SimpleNamespace(pid=2**22 + 1, usedGpuMemory=5 * GIB),
    ]
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{'abc'[gpu] * 8}",
        "nvmlDeviceGetName": lambda gpu: "NVIDIA L4",
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=24 * GIB, free=gpu * GIB),
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: users,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(
    ("visible", "indices"),
    [(None, [0, 1, 2]), ("", []), ("-1", []), ("2,0", [2, 0]), ("GPU-bb", [1]), ("1,7,2", [1])],
)
def test_a_worker_offers_only_the_gpus_that_it_was_given(monkeypatch, visible, indices):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = [device for device in Hardware().devices() if device.kind == "cuda"]
    assert [(gpu.index, gpu.free_bytes) for gpu in gpus] == [(n, n * GIB) for n in indices]


@pytest.mark.usefixtures("three_gpus")
def test_a_replica_sees_its_own_gpus_and_is_charged_for_its_own_processes():
    hardware = Hardware()
    assert hardware.visible_devices([2, 1]) == "GPU-cccccccc,GPU-bbbbbbbb"
    assert (hardware.kind_of([]), hardware.visible_devices([])) == ("cpu", "")
    assert hardware.used_bytes(os.getpgrp(), [2, 1]) == 6 * GIB


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(("info", "used"), [(None, 0), ("loaded", 17 * GIB)])
def test_in_a_container_a_loaded_replica_counts_as_using_its_reservation(info, used):
    status = ReplicaStatus(Assignment("r", None, (1,), 17 * GIB, 0), pid=2**22 + 2, info=info)
    assert Worker("a:1", None, None, Hardware())._measured(status).used_bytes == used
